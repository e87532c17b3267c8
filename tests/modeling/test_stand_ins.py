"""What takes the place of a library's own code, which would wait for the GPU, gives the same."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from torchvision.ops import generalized_box_iou_loss

from uniloader.modeling.heads.referring_expression import _giou_loss
from uniloader.modeling.text_encoder import _TAKE_A_READY_MASK, TextEncoder


@pytest.mark.parametrize("kind", _TAKE_A_READY_MASK)
def test_a_ready_mask_gives_what_transformers_own_does(tmp_path, kind):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.AutoConfig.for_model(kind, **sizes).save_pretrained(tmp_path)
    encoder = TextEncoder(str(tmp_path), False, {}, SimpleNamespace(vocab_size=9, pad_id=0)).eval()
    ids = torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]])
    for mask in ((ids > 0).long(), torch.ones_like(ids)):
        assert encoder._ready(mask) is not mask
        assert torch.equal(encoder(ids, mask), encoder.model(ids, attention_mask=mask).last_hidden_state)
    for mask in (None, torch.ones(2, 1, 4, 4, dtype=torch.bool).tril()):  # as a head of one's own may give
        assert torch.equal(encoder(ids, mask), encoder.model(ids, attention_mask=mask).last_hidden_state)


def test_the_giou_loss_and_its_gradient_are_torchvisions():
    corners = torch.rand(2, 200, 2, 2, generator=torch.Generator().manual_seed(0)).sort(2).values
    first, second = corners.flatten(2).requires_grad_()
    found, expected = _giou_loss(first, second), generalized_box_iou_loss(first, second)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), first) for loss in (found, expected)))

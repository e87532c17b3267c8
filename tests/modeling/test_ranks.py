"""Two real ranks against one process."""

import copy

import torch

from uniloader.engine import launch
from uniloader.engine.distributed.parallel import parallelize, unwrapped
from uniloader.modeling import build_model
from uniloader.utils import comm


def compare_gradients(cfg, report):
    torch.manual_seed(0)
    model, ids = build_model(cfg), torch.randint(5, 20, (6, 5))
    batch = {
        "images": torch.randn(6, 3, 48, 48),
        "image_sizes": torch.tensor([[48, 48]] * 4 + [[20, 48], [48, 30]]),
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "group_ids": torch.tensor([1, 2, 3, 1, 4, 4]),
    }
    own = {key: rows.chunk(2)[comm.get_rank()] for key, rows in batch.items()}
    alone = copy.deepcopy(model)
    alone.head("retrieval").gather = False
    alone("retrieval", batch)["loss_retrieval"][0].backward()

    parallel = parallelize(copy.deepcopy(model))
    (2 * parallel("retrieval", own)["loss_retrieval"][0]).backward()  # DDP averages over the ranks
    expected, got = ({n: p.grad for n, p in m.named_parameters()} for m in (alone, unwrapped(parallel)))
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=1e-3)

    # Sharded blocks must be called equally often on both ranks, although one has images of three sizes.
    cfg.merge_from_other_cfg({"MODEL": {"BACKBONE": "test_vit"}})
    sharded = parallelize(build_model(cfg), sharded=True)
    sharded("retrieval", own)["loss_retrieval"][0].backward()
    norm = sharded.image_encoder.backbone.blocks[0].mlp.fc1.weight.grad.full_tensor().norm()
    (report / str(comm.get_rank())).write_text(str(norm.item()))


def test_two_ranks_give_the_gradient_of_one_process(make_cfg, tmp_path):
    launch(compare_gradients, 2, args=(make_cfg("retrieval"), tmp_path))
    assert float((tmp_path / "0").read_text()) == float((tmp_path / "1").read_text()) > 0

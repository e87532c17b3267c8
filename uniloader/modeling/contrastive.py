"""Contrastive losses over the global batch."""

import torch
from torch import Tensor
from torch.nn import functional

from uniloader.modeling.gather import gather_rows
from uniloader.utils import comm


class Pairs:
    """This rank's pairs of an image and a text, held against those of all ranks.

    Each loss is a sum over this rank's pairs, so the ranks' losses add up to that of the global batch.

    Args:
        images, texts: (B, D) unit vectors. Every rank must give equally many.
        groups: (B,). Pairs of one group, as of one image, are no negatives of each other.
        gather: Without it, only this rank's pairs are negatives.
    """

    def __init__(self, images: Tensor, texts: Tensor, groups: Tensor, gather: bool = True) -> None:
        self._own = own = torch.stack([images, texts], 1)
        self._every, every_group = (gather_rows(own), gather_rows(groups)) if gather else (own, groups)
        first = comm.get_rank() * len(own) if gather else 0
        self._partners = first + torch.arange(len(own), device=own.device)
        self._is_partner = self._partners[:, None] == torch.arange(len(self._every), device=own.device)
        self._is_left_out = ~self._is_partner & (groups[:, None] == every_group)

    def softmax_loss(self, scale: Tensor) -> Tensor:
        """CLIP's loss: the mean of the cross-entropies from images to texts and from texts to images."""
        loss = self._own.new_zeros(())
        for query, key in ((0, 1), (1, 0)):
            logits = scale * similarities(self._own[:, query], self._every[:, key])
            logits = logits.masked_fill(self._is_left_out, -torch.inf)
            loss = loss + functional.cross_entropy(logits, self._partners, reduction="sum") / 2
        return loss

    def sigmoid_loss(self, scale: Tensor, bias: Tensor) -> Tensor:
        """SigLIP's loss: for each text, the binary cross-entropies with every image."""
        logits = scale * similarities(self._own[:, 1], self._every[:, 0]) + bias
        losses = -functional.logsigmoid(torch.where(self._is_partner, logits, -logits))
        return losses.masked_fill(self._is_left_out, 0).sum()


def similarities(queries: Tensor, keys: Tensor) -> Tensor:
    """Return all dot products, in float32 even under autocast, as a scale of 100 magnifies any rounding."""
    with torch.autocast(queries.device.type, enabled=False):
        return queries.float() @ keys.float().T

"""Pointing at the box that a text describes."""

from typing import Any

import torch
from torch import Tensor, nn

from uniloader.config import HEADS
from uniloader.modeling.encoders import Encoders, Fusion
from uniloader.modeling.image_encoder import ImageFeatures, masked_mean
from uniloader.structures import Batch

_L1_WEIGHT = 2.0


@HEADS.register(built_in=True)
class ReferringExpressionHead(nn.Module):
    """Each cell of the feature map reads the text through `layers` layers, and offers a score and a box.

    The best cell's box is the answer. The image's other boxes are not used.
    """

    def __init__(self, encoders: Encoders, layers: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.encoders, dim = encoders, encoders.text_dim
        self.fusion = Fusion(dim, encoders.image_dim, layers, dropout)
        self.gate = nn.Linear(dim, dim)
        self.score = nn.Linear(dim, 1)
        self.box = nn.Sequential(nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, 4))

    def forward(self, batch: Batch) -> dict[str, Any]:
        """Return `loss_referent_place` and `loss_referent_box`, summed over the texts, with their count."""
        images = self.encoders.images(batch)
        logits, boxes = self._offers(batch, images)
        rows = batch.get("text_to_image", slice(None))
        wanted = (batch["referent_boxes"] / _extents(images))[rows, None]
        # The nearer a cell is to the referent's centre, the more it answers for it.
        centres, sides = (wanted[..., :2] + wanted[..., 2:]) / 2, wanted[..., 2:] - wanted[..., :2]
        sides = sides.maximum(1 / images.grids.flip(1)[rows, None])
        distances = ((images.positions.flip(2)[rows] - centres) / sides).square().sum(2)
        shares = (-8 * distances).masked_fill(~images.mask[rows], -torch.inf).softmax(1)
        errors = _giou_loss(boxes, wanted) + _L1_WEIGHT * (boxes - wanted).abs().sum(2)
        return {
            "loss_referent_place": (-(shares * logits.log_softmax(1)).sum(), len(logits)),
            "loss_referent_box": ((shares * errors).sum(), len(logits)),
        }

    def predict(self, batch: Batch) -> dict[str, Any]:
        """Return `boxes`: one for each text, as xyxy in the pixels of `images`."""
        images, rows = self.encoders.images(batch), batch.get("text_to_image", slice(None))
        logits, boxes = self._offers(batch, images)
        best = boxes[torch.arange(len(boxes)), logits.argmax(1)] * _extents(images)[rows]
        return {"boxes": best.clamp(min=0).minimum(batch["image_sizes"].flip(1).repeat(1, 2)[rows])}

    def _offers(self, batch: Batch, images: ImageFeatures) -> tuple[Tensor, Tensor]:
        """For each text and cell, a logit, and an xyxy box from 0 to 1."""
        rows, text_mask = batch.get("text_to_image", slice(None)), batch["attention_mask"]
        cells, mask = (part[rows] for part in self.fusion.memory(images))
        text = self.encoders.text(batch)
        gated = cells * (1 + self.gate(masked_mean(text, text_mask))[:, None])
        hidden = self.fusion(gated, mask, text, text_mask.bool())  # here the image attends to the text
        logits = self.score(hidden)[..., 0].float().masked_fill(~mask, torch.finfo(torch.float16).min)
        shifts, sides = self.box(hidden + cells).float().chunk(2, dim=2)
        sides = sides.sigmoid()
        centres = images.positions.flip(2)[rows] + shifts * sides
        return logits, torch.cat([centres - sides / 2, centres + sides / 2], 2)


def _giou_loss(first: Tensor, second: Tensor, eps: float = 1e-7) -> Tensor:
    """One less the generalised IoU of boxes that broadcast. torchvision's waits for the GPU five times."""

    def area(corner: Tensor, opposite: Tensor) -> Tensor:
        width, height = (opposite - corner).relu().unbind(-1)
        return width * height

    (low, high), (other_low, other_high) = first.chunk(2, -1), second.chunk(2, -1)
    shared = area(low.maximum(other_low), high.minimum(other_high))
    union = area(low, high) + area(other_low, other_high) - shared
    hull = area(low.minimum(other_low), high.maximum(other_high))
    return 1 - (shared / (union + eps) - (hull - union) / (hull + eps))


def _extents(images: ImageFeatures) -> Tensor:
    """(B, 4): the width and height, twice, that each image's cells cover."""
    return (images.grids / images.scales).flip(1).repeat(1, 2)

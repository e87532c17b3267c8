"""Judging whether a text belongs to an image."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from uniloader.config import HEADS
from uniloader.modeling.encoders import Encoders, Fusion
from uniloader.modeling.image_encoder import masked_mean
from uniloader.structures import Batch


@HEADS.register(built_in=True)
class MatchingHead(nn.Module):
    """A two-way classifier on the text's mean vector, after `layers` layers have attended to the image."""

    def __init__(self, encoders: Encoders, layers: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.encoders, dim = encoders, encoders.text_dim
        self.fusion = Fusion(dim, encoders.image_dim, layers, dropout)
        self.classify = nn.Sequential(nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, 2))

    def forward(self, batch: Batch) -> dict[str, Any]:
        """Return `loss_matching`, summed over the pairs, with their count."""
        loss = functional.cross_entropy(self._logits(batch), batch["answers"], reduction="sum")
        return {"loss_matching": (loss, len(batch["answers"]))}

    def predict(self, batch: Batch) -> dict[str, Any]:
        """Return `predictions`: 1 for each text that is taken to match its image, else 0."""
        return {"predictions": self._logits(batch).argmax(-1)}

    def _logits(self, batch: Batch) -> Tensor:
        memory, mask = self.fusion.memory(self.encoders.images(batch))
        rows, text_mask = batch.get("text_to_image", slice(None)), batch["attention_mask"]
        hidden = self.fusion(self.encoders.text(batch), text_mask, memory[rows], mask[rows])
        return self.classify(masked_mean(hidden, text_mask)).float()

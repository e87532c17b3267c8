"""Scoring each choice of a question about an image or clip."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from uniloader.config import HEADS
from uniloader.modeling.encoders import Encoders, Fusion
from uniloader.modeling.image_encoder import ImageFeatures, masked_mean, region_embedding
from uniloader.structures import IGNORE_LABEL, Batch
from uniloader.structures.host_copies import on_host, to_device, where

_REGION_SIZE = 4


@HEADS.register(built_in=True)
class MultipleChoiceHead(nn.Module):
    """Scores a question joined to a choice, after `layers` layers have attended to the image.

    A token that names a box also gets that box's appearance and place.
    """

    def __init__(self, encoders: Encoders, layers: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.encoders, dim = encoders, encoders.text_dim
        self.fusion = Fusion(dim, encoders.image_dim, layers, dropout)
        self.looks = region_embedding(encoders.image_dim, _REGION_SIZE, dim)
        self.place = nn.Linear(4, dim)
        self.wording = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim))
        self.score = nn.Sequential(nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, 1))

    def forward(self, batch: Batch) -> dict[str, Any]:
        """Return `loss_choice`, summed over the questions that have an answer, with their count."""
        logits, answers = self._logits(batch), batch["answers"]
        loss = functional.cross_entropy(logits, answers, ignore_index=IGNORE_LABEL, reduction="sum")
        return {"loss_choice": (loss, int((on_host(answers) != IGNORE_LABEL).sum()))}

    def predict(self, batch: Batch) -> dict[str, Any]:
        """Return `choice_scores`: the (questions, choices) probabilities."""
        return {"choice_scores": self._logits(batch).softmax(1)}

    def _logits(self, batch: Batch) -> Tensor:
        """The (questions, choices) logits, with minus infinity for the choices that do not exist."""
        exists, images = batch["choice_mask"], self.encoders.images(batch)
        choices = where(on_host(exists), exists.device)
        rows = batch["question_to_image"][choices[0]]
        ids, mentions = batch["input_ids"][choices], batch["mentions"][choices]
        text_mask = to_device(on_host(batch["attention_mask"])[on_host(exists)], ids.device)
        text = self.encoders.text({"input_ids": ids, "attention_mask": text_mask})
        named = self._named_regions(batch, images, rows, mentions)
        memory, mask = self.fusion.memory(images)
        hidden = self.fusion(text + named, text_mask, memory.index_select(0, rows), mask[rows])
        # A direct comparison of the words with what they are about, which attention is slow to find.
        seen = masked_mean(named, mentions >= 0) + masked_mean(memory, mask).index_select(0, rows)
        wording = self.wording(_less_their_mean(masked_mean(text, text_mask), exists, choices))
        agreement = (wording * seen).sum(1) / text.shape[-1] ** 0.5
        scores = (self.score(masked_mean(hidden, text_mask))[:, 0] + agreement).float()
        return scores.new_full(exists.shape, -torch.inf).index_put(choices, scores)

    def _named_regions(self, batch: Batch, images: ImageFeatures, rows: Tensor, mentions: Tensor) -> Tensor:
        """For each token, the vector of the box that it names, or zeros."""
        boxes = [target["boxes"] for target in batch["targets"]]
        counts = torch.tensor([len(own) for own in boxes])
        sizes = on_host(batch["image_sizes"]).flip(1).repeat(1, 2).repeat_interleave(counts, 0)
        sizes, firsts = to_device(sizes, rows.device), to_device(counts.cumsum(0) - counts, rows.device)
        dtype = self.place.weight.dtype
        vectors = self.looks(images.regions(boxes, _REGION_SIZE).to(dtype))
        vectors = vectors + self.place((torch.cat(boxes) / sizes).to(dtype))
        numbers = torch.where(mentions >= 0, mentions + 1 + firsts[rows, None], 0)
        return functional.embedding(numbers, functional.pad(vectors, (0, 0, 1, 0)))


def _less_their_mean(vectors: Tensor, exists: Tensor, choices: tuple[Tensor, ...]) -> Tensor:
    """What sets each choice apart from the others of its question, with which it shares most words."""
    table = vectors.new_zeros(*exists.shape, vectors.shape[1]).index_put(choices, vectors)
    return (table - masked_mean(table, exists)[:, None])[choices]

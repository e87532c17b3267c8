"""Naming the relation of ordered pairs of objects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from uniloader.modeling.frequency_prior import FrequencyPrior
from uniloader.modeling.image_features import ImageFeatures

_REGION_SIZE = 2
_GEOMETRY_DIM = 16


class PredicateClassifier(nn.Module):
    """Predicates from two objects' classes, boxes and, where there are images, looks."""

    def __init__(
        self, image_dim: int, dim: int, num_classes: int, num_predicates: int, prior: FrequencyPrior | None
    ) -> None:
        super().__init__()
        self.classes = nn.Embedding(num_classes, dim)
        self.looks = nn.Sequential(
            nn.Flatten(), nn.Linear(image_dim * _REGION_SIZE**2, dim), nn.LayerNorm(dim)
        )
        self.as_subject, self.as_object = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.geometry = nn.Sequential(nn.Linear(_GEOMETRY_DIM, dim), nn.GELU(), nn.Linear(dim, dim))
        self.classify = nn.Sequential(
            nn.GELU(), nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, num_predicates)
        )
        self.prior = prior

    def forward(
        self, images: ImageFeatures | None, objects: Sequence[Any], pairs: Sequence[Tensor]
    ) -> Tensor:
        """(all pairs, predicates) logits, from each image's `boxes`, `labels` and pairs of them."""
        boxes, labels = [own["boxes"] for own in objects], torch.cat([own["labels"] for own in objects])
        vectors = self.classes(labels)
        if images is not None:
            vectors = vectors + self.looks(images.regions(boxes, _REGION_SIZE).to(vectors.dtype))
        # Scaled by the boxes' own extent, which data without images has too.
        places = torch.cat([own / own.max().clamp(min=1) if len(own) else own for own in boxes])
        firsts = np.cumsum([0, *map(len, boxes)])[:-1].tolist()
        subjects, others = torch.cat([ends + first for ends, first in zip(pairs, firsts, strict=True)]).T
        hidden = self.geometry(_pair_geometry(places[subjects], places[others]).to(vectors.dtype))
        # Unlike plain indexing, index_select sums its gradient in a fixed order on several CPU threads.
        hidden = hidden + self.as_subject(vectors).index_select(0, subjects)
        logits = self.classify(hidden + self.as_object(vectors).index_select(0, others)).float()
        return logits if self.prior is None else logits + self.prior(labels[subjects], labels[others])


def _pair_geometry(first: Tensor, second: Tensor) -> Tensor:
    """Both boxes, the direction and distance between them, their relative sizes, and their overlap."""
    sides = [(boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-3) for boxes in (first, second)]
    offsets = (second[:, :2] + second[:, 2:] - first[:, :2] - first[:, 2:]) / (sides[0] + sides[1])
    shared = (first[:, 2:].minimum(second[:, 2:]) - first[:, :2].maximum(second[:, :2])).clamp(min=0)
    covered = [(shared / own).prod(1, keepdim=True) for own in sides]
    directions = functional.normalize(offsets, dim=1, eps=1e-3)
    return torch.cat([first, second, offsets.asinh(), directions, (sides[0] / sides[1]).log(), *covered], 1)

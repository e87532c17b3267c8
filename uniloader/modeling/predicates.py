"""Naming the relation of ordered pairs of objects, with a prior from the training data's counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from uniloader.modeling.image_encoder import ImageFeatures, region_embedding
from uniloader.structures import Dataset
from uniloader.utils.errors import ConfigError, DataError

_MAX_ENTRIES = 2**26
_REGION_SIZE = 2
_GEOMETRY_DIM = 16


class FrequencyPrior(nn.Module):
    """log P(predicate | subject's class, object's class), where a pair without a relation is background.

    The table is saved with the weights. With no `dataset` it is flat until they are loaded.
    """

    log_shares: Tensor

    def __init__(self, dataset: Dataset | None, num_classes: int, num_predicates: int) -> None:
        super().__init__()
        if num_classes**2 * num_predicates > _MAX_ENTRIES:
            raise ConfigError(
                f"FREQUENCY_PRIOR needs a table of {num_classes} × {num_classes} × {num_predicates} entries, "
                f"and the limit is {_MAX_ENTRIES:,}. Turn it off, or give the dataset a smaller VOCABULARY."
            )
        counts = np.zeros((num_classes, num_classes, num_predicates), np.float32)
        if dataset is not None:
            _count(dataset, counts)
        # One more sighting, shared as over all pairs, so that nothing is impossible.
        overall = counts.sum((0, 1), dtype=np.float64) + 1
        counts += overall / overall.sum()
        self.register_buffer("log_shares", torch.from_numpy(np.log(counts / counts.sum(2, keepdims=True))))

    def forward(self, subject_classes: Tensor, object_classes: Tensor) -> Tensor:
        """Return the (pairs, predicates) log-probabilities for pairs of these classes."""
        return self.log_shares[subject_classes, object_classes]


def _count(dataset: Dataset, counts: NDArray[np.float32]) -> None:
    for index in range(len(dataset)):
        record = dataset[index]
        if record.labels is None or record.relations is None:
            continue
        labels = np.asarray(record.labels, np.int64).reshape(-1)
        relations = np.asarray(record.relations, np.int64).reshape(-1, 3)
        subjects, others, predicates = np.unique(relations, axis=0).T
        unrelated = ~np.eye(len(labels), dtype=bool)
        try:
            unrelated[subjects, others] = False
            np.add.at(counts, (labels[subjects], labels[others], predicates), 1)
            np.add.at(counts[..., 0], tuple(labels[ends] for ends in unrelated.nonzero()), 1)
        except IndexError as error:
            raise DataError(
                f"{record.source or f'record {record.key}'}: a box, class or predicate is out of range "
                f"({error}). Fix the record, or set the head's NUM_CLASSES and NUM_PREDICATES."
            ) from None


class PredicateClassifier(nn.Module):
    """Classifies predicates from two objects' classes, boxes and, where there are images, appearance."""

    def __init__(
        self, image_dim: int, dim: int, num_classes: int, num_predicates: int, prior: FrequencyPrior | None
    ) -> None:
        super().__init__()
        self.classes = nn.Embedding(num_classes, dim)
        self.looks = region_embedding(image_dim, _REGION_SIZE, dim)
        self.as_subject, self.as_object = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.geometry = nn.Sequential(nn.Linear(_GEOMETRY_DIM, dim), nn.GELU(), nn.Linear(dim, dim))
        self.classify = nn.Sequential(
            nn.GELU(), nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, num_predicates)
        )
        self.prior = prior

    def forward(
        self, images: ImageFeatures | None, objects: Sequence[Any], pairs: Sequence[Tensor]
    ) -> Tensor:
        """Return (all pairs, predicates) logits, from each image's `boxes`, `labels` and pairs of them."""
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

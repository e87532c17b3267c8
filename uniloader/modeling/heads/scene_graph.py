"""Naming the relation of every ordered pair of objects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from uniloader.config import HEADS
from uniloader.modeling.encoders import Encoders
from uniloader.modeling.image_features import ImageFeatures
from uniloader.structures import Batch, Dataset, Metadata
from uniloader.utils.errors import ConfigError, DataError

_REGION_SIZE = 2
_GEOMETRY_DIM = 16


@HEADS.register()
class SceneGraphHead(nn.Module):
    """PredCls: predicates from two objects' classes, boxes and, where the batch has pictures, looks.

    Args:
        dim: The length of an object's vector.
        background_weight: The weight in the loss of a pair that has no relation.
        num_classes: With the background. By default from the dataset's metadata, or else from its records.
        num_predicates: Likewise.
    """

    def __init__(
        self,
        encoders: Encoders,
        dataset: Dataset,
        metadata: Metadata,
        task: Any = None,
        dim: int = 128,
        background_weight: float = 0.3,
        num_classes: int | None = None,
        num_predicates: int | None = None,
    ) -> None:
        super().__init__()
        if getattr(task, "mode", "PredCls") != "PredCls":
            raise ConfigError(
                f"SceneGraphHead does not do {task.mode}. Set MODE to PredCls, or another HEAD."
            )
        if dim < 1 or background_weight < 0:
            raise ConfigError(
                f"DIM is {dim} and BACKGROUND_WEIGHT {background_weight}. Give at least 1 and 0."
            )
        self.encoders, self.background_weight = encoders, background_weight
        self.num_classes = num_classes or len(metadata.class_names)
        self.num_predicates = num_predicates or len(metadata.predicate_names)
        if not (self.num_classes and self.num_predicates):
            classes, predicates = _count_ids(dataset)
            self.num_classes = self.num_classes or classes
            self.num_predicates = self.num_predicates or predicates
        self.classes = nn.Embedding(self.num_classes, dim)
        region_dim = encoders.image_dim * _REGION_SIZE**2
        self.looks = nn.Sequential(nn.Flatten(), nn.Linear(region_dim, dim), nn.LayerNorm(dim))
        self.as_subject, self.as_object = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.geometry = nn.Sequential(nn.Linear(_GEOMETRY_DIM, dim), nn.GELU(), nn.Linear(dim, dim))
        self.predicates = nn.Sequential(
            nn.GELU(), nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, self.num_predicates)
        )

    def forward(self, batch: Batch) -> dict[str, Any]:
        targets = batch["targets"]
        examples = [_examples(target) for target in targets]
        self._check_ids([rows[:, 2] for rows in examples], batch, "predicate", self.num_predicates)
        logits = self._logits(batch, self._images(batch), targets, [rows[:, :2] for rows in examples])
        wanted = torch.cat(examples)[:, 2]
        weights = torch.where(wanted == 0, self.background_weight, 1.0)
        losses = functional.cross_entropy(logits, wanted, reduction="none")
        return {"loss_predicate": ((weights * losses).sum(), len(wanted))}

    def predict(self, batch: Batch) -> dict[str, Any]:
        objects = [{"boxes": target["boxes"], "labels": target["labels"]} for target in batch["targets"]]
        pairs = [_distinct(own["boxes"]).nonzero() for own in objects]
        scores = self._logits(batch, self._images(batch), objects, pairs).softmax(-1)
        return {
            "graphs": [
                {**own, "scores": scores.new_ones(len(own["boxes"])), "pairs": ends, "predicate_scores": rows}
                for own, ends, rows in zip(objects, pairs, scores.split([len(p) for p in pairs]), strict=True)
            ]
        }

    def _images(self, batch: Batch) -> ImageFeatures | None:
        return self.encoders.images(batch) if "images" in batch else None

    def _logits(
        self, batch: Batch, images: ImageFeatures | None, objects: Sequence[Any], pairs: Sequence[Tensor]
    ) -> Tensor:
        """(all pairs, predicates), given each picture's `boxes` and `labels`, and its pairs of them."""
        boxes, labels = [own["boxes"] for own in objects], [own["labels"] for own in objects]
        self._check_ids(labels, batch, "class", self.num_classes)
        vectors = self.classes(torch.cat(labels))
        if images is not None:
            vectors = vectors + self.looks(images.regions(boxes, _REGION_SIZE).to(vectors.dtype))
        # Scaled by the boxes' own extent, which data without pictures has too.
        places = torch.cat([own / own.max().clamp(min=1) if len(own) else own for own in boxes])
        firsts = np.cumsum([0, *map(len, boxes)])[:-1].tolist()
        subjects, others = torch.cat([ends + first for ends, first in zip(pairs, firsts, strict=True)]).T
        hidden = self.geometry(_pair_geometry(places[subjects], places[others]).to(vectors.dtype))
        # Unlike plain indexing, index_select sums its gradient in a fixed order on several CPU threads.
        hidden = hidden + self.as_subject(vectors).index_select(0, subjects)
        return self.predicates(hidden + self.as_object(vectors).index_select(0, others)).float()

    def _check_ids(self, ids: Sequence[Tensor], batch: Batch, kind: str, count: int) -> None:
        every = torch.cat(list(ids))
        if ((every < 0) | (every >= count)).any():
            key, wrong = next(
                (key, i)
                for key, own in zip(batch["keys"], ids, strict=True)
                for i in own.tolist()
                if not 0 <= i < count
            )
            raise DataError(
                f"sample {key} has the {kind} id {wrong}, but the head knows 0 to {count - 1}. "
                "Mend the record, or set the head's NUM_CLASSES and NUM_PREDICATES."
            )


def _distinct(boxes: Tensor) -> Tensor:
    return ~torch.eye(len(boxes), dtype=torch.bool, device=boxes.device)


def _examples(target: Any) -> Tensor:
    """Rows of (subject, object, predicate): the true relations, then all other pairs as background."""
    relations, unrelated = target["relations"], _distinct(target["boxes"])
    unrelated[relations[:, 0], relations[:, 1]] = False
    return torch.cat([relations, functional.pad(unrelated.nonzero(), (0, 1))])


def _pair_geometry(first: Tensor, second: Tensor) -> Tensor:
    """Both boxes, the direction and distance between them, their relative sizes, and their overlap."""
    sides = [(boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-3) for boxes in (first, second)]
    offsets = (second[:, :2] + second[:, 2:] - first[:, :2] - first[:, 2:]) / (sides[0] + sides[1])
    shared = (first[:, 2:].minimum(second[:, 2:]) - first[:, :2].maximum(second[:, :2])).clamp(min=0)
    covered = [(shared / own).prod(1, keepdim=True) for own in sides]
    directions = functional.normalize(offsets, dim=1, eps=1e-3)
    return torch.cat([first, second, offsets.asinh(), directions, (sides[0] / sides[1]).log(), *covered], 1)


def _count_ids(dataset: Dataset) -> tuple[int, int]:
    """How many class and predicate ids the records use, counting from the background's 0."""
    classes = predicates = 1
    for index in range(len(dataset)):
        record = dataset[index]
        if record.labels is not None and len(record.labels):
            classes = max(classes, int(np.max(np.asarray(record.labels))) + 1)
        if record.relations is not None and len(record.relations):
            predicates = max(predicates, int(np.asarray(record.relations)[:, 2].max()) + 1)
    return classes, predicates

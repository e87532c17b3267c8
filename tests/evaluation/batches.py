"""Evaluation batches, and stand-ins for a model's outputs, with known right answers."""

import numpy as np
import torch

ON, RIDING, WEARING = 1, 2, 3


def batch_of(indices, groups=None, padding=None, **fields):
    return {
        "keys": [str(index) for index in indices],
        "indices": torch.tensor(indices),
        "group_ids": torch.tensor(groups or indices),
        "is_padding": torch.tensor(padding or [False] * len(indices)),
        **fields,
    }


def rider():
    """A man on, and riding, a horse, and wearing a hat: the prediction and the target."""
    objects = {"boxes": [[10, 10, 50, 90], [0, 60, 120, 150], [20, 0, 40, 12]], "labels": [1, 2, 3]}
    prediction = {
        **objects,
        "scores": [1, 1, 1],
        "pairs": [[0, 1], [0, 2]],
        "predicate_scores": [[0.1, 0.6, 0.3, 0.0], [0.3, 0.2, 0.0, 0.5]],
    }
    return prediction, {**objects, "relations": [[0, 1, ON], [0, 1, RIDING], [0, 2, WEARING]]}


def random_scene(rng):
    """Few classes, coarse boxes and coarse scores, so that overlaps, duplicates and ties are all common."""
    count = rng.integers(2, 6)
    corners = rng.integers(0, 3, (count, 2)) * 3
    boxes = np.hstack([corners, corners + rng.integers(3, 5, (count, 2)) * 3])
    labels = rng.integers(1, 3, count)
    triples = rng.integers(0, 7)
    relations = np.column_stack([rng.integers(0, count, (triples, 2)), rng.integers(1, 4, triples)])
    pairs = rng.integers(0, count, (rng.integers(0, 15), 2))
    prediction = {
        "boxes": boxes + rng.integers(0, 2, boxes.shape) * 3,
        "labels": np.where(rng.random(count) < 0.9, labels, 3 - labels),
        "scores": rng.integers(1, 3, count) / 2,
        "pairs": pairs,
        "predicate_scores": rng.integers(0, 4, (len(pairs), 5)) / 4,
    }
    return prediction, {"boxes": boxes, "labels": labels, "relations": relations}

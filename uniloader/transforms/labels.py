"""Keeping boxes and relations true while the image is cropped, resized and flipped."""

from typing import Any

import numpy as np

from uniloader.structures import Sample
from uniloader.transforms.view import View

_PER_BOX = ("boxes", "labels", "attributes", "box_ids")


def protected_boxes(sample: Sample) -> Any:
    """Which of the sample's boxes no crop may remove: the referent, and those that a question names."""
    count = 0 if sample.boxes is None else len(sample.boxes)
    box_ids = np.arange(count) if sample.box_ids is None else sample.box_ids
    protected = np.isin(box_ids, list(sample.record.extra.get("named_boxes", ())))
    if sample.referent is not None and count:
        protected[sample.referent] = True
    return protected


def protected_region(sample: Sample) -> tuple[float, float, float, float] | None:
    """The smallest box around all protected ones, if there are any."""
    if sample.boxes is None or not (protected := protected_boxes(sample)).any():
        return None
    boxes = np.asarray(sample.boxes)[protected]
    return (*boxes[:, :2].min(axis=0).tolist(), *boxes[:, 2:].max(axis=0).tolist())


def move_labels(sample: Sample, view: View, input_size: tuple[int, int]) -> None:
    """Carry the sample's boxes into the view. Those that it cuts away go, with their relations."""
    if sample.boxes is None:
        return
    left, top, right, bottom = view.window
    height, width = view.size
    boxes = np.asarray(sample.boxes, dtype=np.float64).reshape(-1, 4)
    inside = boxes.clip([left, top] * 2, [right, bottom] * 2)
    moved = (inside - [left, top] * 2) * ([width / (right - left), height / (bottom - top)] * 2)
    was_cut = (inside != boxes.clip(0, input_size[::-1] * 2)).any(axis=1)
    is_gone = was_cut & ((moved[:, 2:] - moved[:, :2]) < 1).any(axis=1) & ~protected_boxes(sample)
    if view.flipped:
        moved[:, [0, 2]] = width - moved[:, [2, 0]]
        _mirror_predicates(sample)
    sample.boxes = moved.astype(np.float32)
    if is_gone.any():
        _keep_boxes(sample, ~is_gone)


def check_rows(sample: Sample, transform: str) -> None:
    """After a user's transform, which may add or remove boxes: has each still its row everywhere?"""
    if sample.boxes is None:
        return
    count = len(sample.boxes)
    is_stale = sample.box_ids is not None and len(sample.box_ids) != count
    if is_stale and not len(sample.record.extra.get("named_boxes", ())):
        sample.box_ids = None  # only the boxes that a question names depend on them
    for name in _PER_BOX:
        if (values := getattr(sample, name)) is not None and len(values) != count:
            raise TypeError(f"{transform} left {count} boxes, but {len(values)} {name}. Keep them in step.")


def _mirror_predicates(sample: Sample) -> None:
    flip_map = sample.metadata.flip_map
    if flip_map and sample.relations is not None:
        sample.relations = np.array(sample.relations).reshape(-1, 3)
        sample.relations[:, 2] = [flip_map.get(p, p) for p in sample.relations[:, 2].tolist()]


def _keep_boxes(sample: Sample, keep: Any) -> None:
    renumbered = np.cumsum(keep) - 1
    for name in _PER_BOX:
        if (values := getattr(sample, name)) is not None:
            setattr(sample, name, np.asarray(values)[keep])
    if sample.referent is not None:
        sample.referent = int(renumbered[sample.referent])
    if sample.relations is not None:
        relations = np.asarray(sample.relations, dtype=np.int64).reshape(-1, 3)
        sample.relations = relations[keep[relations[:, :2]].all(axis=1)]
        sample.relations[:, :2] = renumbered[sample.relations[:, :2]]

"""Checking a record, and turning it into a sample on a canvas."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.random import Generator

from uniloader.io.caches.base import MediaCache
from uniloader.io.images.decoding import open_image
from uniloader.io.images.media import media_identity, media_of
from uniloader.io.images.orientation import upright_boxes
from uniloader.io.images.pixels import PixelSource
from uniloader.io.video.clip import open_clip
from uniloader.io.video.decoding import Decoding
from uniloader.structures import Metadata, Record, Sample
from uniloader.utils.errors import DataError
from uniloader.utils.keyed import hash_key


def missing_fields(record: Record, required: Iterable[str]) -> list[str]:
    """Those of the `required` fields that the record lacks. A video counts as an image."""

    def has(field: str) -> bool:
        if field == "image":
            return media_of(record) is not None
        if field == "captions":
            return len(record.captions) > 0
        return getattr(record, field, record.extra.get(field)) is not None

    return [field for field in required if not has(field)]


def open_pixels(
    record: Record, decoding: Decoding | None = None, cache: MediaCache | None = None
) -> PixelSource | None:
    if record.image is not None:
        return open_image(record.image) if cache is None else cache.open_picture(record.image)
    if record.video is not None:
        return open_clip(record, decoding) if cache is None else cache.open_clip(record, decoding)
    return None


def group_id(record: Record, dataset_name: str) -> int:
    """A 63-bit number that is equal for records of one image or clip."""
    identity = media_identity(record)
    return hash_key(*((dataset_name, record.key) if identity is None else (identity,))) >> 1


def make_sample(
    record: Record, metadata: Metadata, source: PixelSource | None, rng: Generator | None
) -> Sample:
    """The sample before any transform. `rng` draws its caption; without one it has the first."""
    sample = Sample(record=record, metadata=metadata, texts=list(record.captions), referent=record.referent)
    if sample.texts:
        sample.text = sample.texts[0 if rng is None else rng.integers(len(sample.texts))]
    if record.boxes is not None:
        _add_regions(sample)
    elif record.labels is not None:
        sample.labels = np.array(record.labels, dtype=np.int64)
    if source is not None:
        height, width = sample.original_size = source.size
        sample.window = (0, 0, width, height)
        if sample.boxes is not None:
            if metadata.box_frame == "stored":
                sample.boxes = upright_boxes(sample.boxes, source.orientation, source.size)
            sample.boxes = sample.boxes.clip(0, np.array([width, height] * 2, dtype=np.float32))
    sample.original_boxes = None if sample.boxes is None else sample.boxes.copy()
    return sample


def _add_regions(sample: Sample) -> None:
    record = sample.record
    try:
        sample.boxes = np.array(np.asarray(record.boxes), dtype=np.float32).reshape(len(record.boxes), 4)
        count = len(sample.boxes)
        if record.labels is not None:
            sample.labels = np.array(np.asarray(record.labels), dtype=np.int64).reshape(count)
        if record.relations is not None:
            relations = np.asarray(record.relations)
            sample.relations = np.array(relations, dtype=np.int64).reshape(len(relations), 3)
    except ValueError as error:
        raise DataError(
            f"its regions are malformed ({error}). Give N×4 boxes, N labels, R×3 relations."
        ) from None
    sample.box_ids = np.arange(count)
    sample.attributes = None if record.attributes is None else _padded_ids(record.attributes)
    if sample.attributes is not None and len(sample.attributes) != count:
        raise DataError(
            f"it has {count} boxes, but attributes for {len(sample.attributes)}. Give a row each."
        )
    if not np.isfinite(sample.boxes).all():
        raise DataError("a box is not a number. Fix the annotation.")
    named = [] if sample.relations is None else sample.relations[:, :2].ravel().tolist()
    for box in named if record.referent is None else [*named, record.referent]:
        if not 0 <= box < count:
            raise DataError(f"it refers to box {box}, but has only {count} boxes. Fix the annotation.")


def _padded_ids(rows: Any) -> Any:
    padded = np.zeros((len(rows), max(map(len, rows), default=0)), dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded

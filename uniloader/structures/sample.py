"""A record on its way to the batch."""

from dataclasses import dataclass, field
from typing import Any

from uniloader.structures.record import Metadata, Record


@dataclass(kw_only=True)
class Sample:
    """What transforms change and tasks encode. A transform may change it in place, and returns it."""

    record: Record
    image: Any = None
    """An (H, W, 3) `uint8` RGB array, or (T, H, W, 3); None for text-only data."""
    images: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    """For the task: all the record's images and clips, transformed. `image` is then the first of them."""
    text: str | None = None
    """The caption drawn for this visit; in evaluation, the first."""
    texts: list[str] = field(default_factory=list)
    """All the captions, for evaluation to score."""
    boxes: Any = None
    """(N, 4) `float32`, in the pixels of `image`."""
    labels: Any = None
    attributes: Any = None
    relations: Any = None
    referent: int | None = None
    """These four are as in the record, renumbered where a crop has removed boxes."""
    box_ids: Any = None
    """For each box, its row in the record."""
    metadata: Metadata = field(default_factory=Metadata)
    original_size: tuple[int, int] | None = None
    """(height, width) of the upright image before any transform."""
    original_boxes: Any = None
    """All the record's boxes, in the pixels of that image."""
    window: tuple[float, float, float, float] | None = None
    """The x1, y1, x2, y2 in that image of the corners of `image`. After a flip, x1 > x2."""
    extra: dict[str, Any] = field(default_factory=dict)

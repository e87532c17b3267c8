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
    text: str | None = None
    """The caption drawn for this visit; in evaluation, the first."""
    boxes: Any = None
    """(N, 4) `float32`, in the pixels of `image`."""
    labels: Any = None
    attributes: Any = None
    relations: Any = None
    referent: int | None = None
    """These four are as in the record, renumbered where a crop has removed boxes."""
    metadata: Metadata = field(default_factory=Metadata)
    original_size: tuple[int, int] | None = None
    """(height, width) of the upright picture before any transform."""
    extra: dict[str, Any] = field(default_factory=dict)

"""What is asked of a worker, and what it hands back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from uniloader.io.images.pixels import Pixels, copy_channel_first
from uniloader.structures import Batch


class Job(NamedTuple):
    """One rank's part of the batch `number` of a task. `step` is for messages only."""

    task: str
    number: int
    seed: int = 0
    step: int | None = None


SURVEY = -1
"""In place of a batch number: look at a few records, and describe the dataset."""


class Fault(NamedTuple):
    """A sample that could not be loaded. A `blamed` one crashed or hung its worker."""

    dataset_index: int
    key: str | None
    error: str
    blamed: bool = False


@dataclass
class Parcel:
    """A batch but for its images, which are kept apart so that they can be stacked right where they go."""

    batch: Batch
    pictures: Sequence[Pixels] = ()
    size_divisor: int = 0
    stacked: Pixels | None = None
    sample_keys: list[int] = field(default_factory=list)
    """The key of each sample's random numbers."""
    faults: list[Fault] = field(default_factory=list)

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        """(B, 3, H, W) or (B, T, 3, H, W), which holds the largest image."""
        divisor = self.size_divisor or 1
        height, width = (max(picture.shape[axis] for picture in self.pictures) for axis in (-3, -2))
        frames = self.pictures[0].shape[:-3]
        return len(self.pictures), *frames, 3, height + -height % divisor, width + -width % divisor

    def stack_into(self, out: Pixels) -> None:
        """Write the images channel first, with zeros to their right and below."""
        for target, picture in zip(out, self.pictures, strict=True):
            height, width = picture.shape[-3:-1]
            if (height, width) != target.shape[-2:]:
                target[..., height:, :] = 0
                target[..., :height, width:] = 0
            copy_channel_first(picture, target[..., :height, :width])


class Producer(Protocol):
    def produce(self, job: Job, blamed: Mapping[int, Any]) -> Parcel:
        """Make the job's parcel without touching the `blamed` samples, given as {index: Fault}."""

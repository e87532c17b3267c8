"""What passes through the stages, and what all stages share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.random import Generator

from uniloader.io.images.pixels import PixelSource
from uniloader.loader.workers.limits import shortage_behind
from uniloader.loader.workers.request import Fault, WorkerError
from uniloader.structures import Record, Sample, Transform
from uniloader.structures.record import ClipTimes
from uniloader.transforms.canvas import Canvas, run_chain
from uniloader.utils import activity
from uniloader.utils.credentials import redact
from uniloader.utils.errors import ConfigError, DataError, ResourceError
from uniloader.utils.interrupts import safe_point

CLIP_NOTES = ("frames", "frame_mask")
"""The keys of `Sample.extra` that describe one clip."""


@dataclass(slots=True)
class Media:
    """One image or clip of an item. An item that has only text has one of these too, with an empty canvas."""

    record: Record
    """The item's record, with just this image or video."""
    canvas: Canvas
    sample: Sample
    """As the transforms see it while they work on this canvas."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Its own `CLIP_NOTES`, which are in the sample's `extra` only during its turn."""
    times: ClipTimes | None = None

    def transform(self, transforms: Sequence[Transform], rng: Generator) -> None:
        """Run `transforms` on this image or clip."""
        self.sample.extra.update(self.notes)
        self.sample = run_chain(transforms, self.canvas, self.sample, rng)
        extra = self.sample.extra
        self.notes = {name: extra.pop(name) for name in CLIP_NOTES if name in extra} if extra else {}


@dataclass(slots=True)
class Item:
    """One visit to a record. Each stage fills in its own fields, or else the `fault`."""

    index: int
    key: int
    """Of its random numbers."""
    fault: Fault | None = None
    record: Any = None
    as_lists: bool = False
    """These two are from `Read`. The second says that the task gets its media as `images` and `videos`."""
    opened: Sequence[tuple[Record, PixelSource | None]] = ()
    """Its images and clips, each with a record that has just that one, until `Plan` has made them `media`."""
    rng: Any = None
    media: list[Media] = field(default_factory=list)
    global_rng_state: Any = None
    """These three are from `Plan`. The last is None if nothing has drawn from the global generators yet."""
    encoded: Any = None
    """From `Encode`."""

    def fail(self, reason: object) -> None:
        """Make it a bad sample."""
        key = self.record.key if self.record else None
        self.fault = Fault(self.index, key, redact(f"{_describe(self)}: {reason}"))

    @property
    def sample(self) -> Sample:
        """What the task encodes. It is the first image's, which alone has the boxes."""
        return self.media[0].sample


@dataclass
class Stage:
    """A step from a list of items to the same list. A subclass gives `apply`, or works on the whole list."""

    task_name: str

    def __call__(self, items: list[Item]) -> list[Item]:
        return self.each(self.apply, items)

    def each(self, step: Callable[[Item], None], items: list[Item]) -> list[Item]:
        """Take the `step` for each item that has no fault. A `DataError` becomes the item's fault."""
        for item in items:
            if item.fault is not None:
                continue
            safe_point()
            activity.turn_to(item.index, item.record.key if item.record else "", item.key)
            try:
                step(item)
            except DataError as error:
                if shortage_behind(error):  # any sample would have failed
                    raise
                item.fail(error)
            except (ConfigError, ResourceError) as error:
                raise type(error)(f"task {self.task_name}, {_describe(item)}: {error}") from error
            except Exception as error:
                raise WorkerError(f"task {self.task_name}, {_describe(item)}: {error!r}") from error
        activity.turn_to(activity.NO_SAMPLE)
        return items

    def apply(self, item: Item) -> None:
        """Fill in this stage's fields of `item`."""
        raise NotImplementedError


def images_in(sample: Sample) -> int:
    """Return how many images a rendered sample has, a video's frames among them."""
    return len(sample.images) + sum(map(len, sample.videos))


def _describe(item: Item) -> str:
    if (record := item.record) is None:
        return f"record {item.index}"
    return f"sample {record.key}" + (f" ({redact(str(record.source))})" if record.source else "")

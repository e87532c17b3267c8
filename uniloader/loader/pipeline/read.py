"""The first stage: from a dataset index to its `Record`."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from uniloader.datasets.base import spread_indices
from uniloader.io.storage.concurrency import RecentValues
from uniloader.io.video.clip import window_of
from uniloader.loader.pipeline.drawing import dataset_may_draw
from uniloader.loader.pipeline.stage import Item, Stage
from uniloader.loader.workers.request import Skip
from uniloader.structures import Metadata, Record
from uniloader.structures.contracts import locate, members_of
from uniloader.structures.messages import UnreadableMessages
from uniloader.structures.record import split_media
from uniloader.structures.traits import DatasetTraits, TaskTraits
from uniloader.transforms.temporal import DEFAULT_FRAMES
from uniloader.utils import activity
from uniloader.utils.errors import DataError, ResourceError
from uniloader.utils.global_rng import seed_globals
from uniloader.utils.keyed import hash_key

LIST_FIELDS = frozenset({"images", "videos"})

_ONCE_IN_EXTRA = LIST_FIELDS | {"answers", "messages"}  # where users kept them before `Record` had them
_MAX_PARTS_REMEMBERED = 4096
PROBES_PER_PART = 8  # the fingerprints in saved states depend on it


class Probe(NamedTuple):
    """What a few records tell of a task's data."""

    video_frames: int
    """How many its videos give by default, or 0 if it seems to have none."""
    has_lists: bool
    """Whether some give the task lists of media. Then all do, so that every batch has one form."""


@dataclass
class Read(Stage):
    """Fills in `record`. For a task that takes a single image, a list of one becomes `image` or `video`."""

    dataset: DatasetTraits
    task: TaskTraits

    def __post_init__(self) -> None:
        self.may_draw = dataset_may_draw(self.dataset.component)
        self._parts: RecentValues[DatasetTraits] = RecentValues(_MAX_PARTS_REMEMBERED)

    def apply(self, item: Item) -> None:
        if self.may_draw:
            seed_globals(hash_key("record", item.key))
        record = reading(self.dataset.component.__getitem__, item.index)
        if not isinstance(record, Record):  # from a subclass of a built-in format, which is not adapted
            raise TypeError(f"the dataset returned {type(record).__name__}; it must return a Record")
        item.record = record
        if isinstance(record.messages, UnreadableMessages) and "messages" in self.task.requires:
            raise copy.copy(record.messages.error)  # now, so that the first look at the data shows it
        if record.has_lists:
            item.as_lists, singles = self.task.takes_lists, split_media(record)
            if len(singles) == 1 and self.task.takes_single:
                item.record = singles[0]

    def at(self, indices: Iterable[int], skip: Skip) -> list[Item]:
        """Read the records at `indices`, for a look at the dataset outside the stream."""
        return self([Item(index, 0, skip.get(index)) for index in indices])

    def probe(self, skip: Skip) -> Probe:
        """Look at a few records of each dataset. They are the same everywhere, so all ranks agree."""
        items: list[Item] = []
        first = 0
        for part in members_of(self.dataset.component):
            items += self.at((first + index for index in spread_indices(len(part), PROBES_PER_PART)), skip)
            first += len(part)
        return self.probe_of(items)

    def probe_of(self, items: Sequence[Item]) -> Probe:
        """What those records tell, given their items."""
        singles = (single for item in items if item.fault is None for single in split_media(item.record))
        frames = (self._frames(single) for single in singles if single.image is None)
        return Probe(next(frames, 0), any(item.as_lists for item in items))

    def _frames(self, record: Record) -> int:
        if window := window_of(record):
            return window.length
        is_whole = self.task.keeps_frames and isinstance(record.video, list | tuple)
        return len(record.video) if is_whole else DEFAULT_FRAMES

    def metadata(self, index: int) -> Metadata:
        """The metadata of the dataset that really holds the record at `index`."""
        whole = self.dataset
        if (part := locate(whole.component, index)[0]) is whole.component:
            return whole.metadata
        return self._parts.get(id(part), lambda: DatasetTraits.of(part)).metadata


def reading(read: Callable[..., Any], *arguments: Any) -> Any:
    """Call `read`. Users' datasets and `MediaRef`s report unreadable files with the built-in errors."""
    activity.enter("read")
    try:
        return read(*arguments)
    except (ConnectionError, TimeoutError) as error:
        raise ResourceError(f"its storage cannot be reached ({error}). Resume once it is back.") from error
    except OSError as error:
        raise DataError(f"it cannot be read ({error}).") from error


def missing_fields(record: Record, required: Iterable[str], as_lists: bool = False) -> list[str]:
    """Those of the `required` fields that the record lacks. A video counts as an image."""

    def has(field: str) -> bool:
        if field == "image":
            return record.image is not None or bool(split_media(record))
        if field == "captions":
            return len(record.captions) > 0
        if field in LIST_FIELDS and as_lists:
            return True
        if field in _ONCE_IN_EXTRA and record.extra.get(field) is not None:
            return True
        return getattr(record, field, record.extra.get(field)) is not None

    return [field for field in required if not has(field)]


def surplus_media(record: Record, task: TaskTraits) -> str | None:
    """What is wrong, if the record has several images or videos and the task takes only one."""
    if record.has_lists and task.takes_single and (count := len(split_media(record))) > 1:
        return f"it has {count} images or videos, but the task takes one. Split the record."
    return None

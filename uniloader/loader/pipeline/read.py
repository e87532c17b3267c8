"""The first stage: from a dataset index to its `Record`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from uniloader.io.storage.concurrency import RecentValues
from uniloader.loader.pipeline.stage import Item, Stage
from uniloader.loader.workers.request import Skip
from uniloader.structures import Metadata, Record
from uniloader.structures.record import split_media
from uniloader.structures.traits import DatasetTraits, TaskTraits
from uniloader.structures.wrappers import Wrapper, locate
from uniloader.utils import activity
from uniloader.utils.errors import DataError, ResourceError
from uniloader.utils.global_rng import seed_globals
from uniloader.utils.keyed import hash_key

# These were added to `Record` after users could keep things of the same names in `extra`.
_ALSO_IN_EXTRA = ("images", "videos")
_MAX_PARTS_REMEMBERED = 4096


@dataclass
class Read(Stage):
    """Fills in `record`. For a task that takes a single image, a list of one becomes `image` or `video`."""

    dataset: DatasetTraits
    task: TaskTraits

    def __post_init__(self) -> None:
        self.may_draw = not self.dataset.is_built_in or isinstance(self.dataset.component, Wrapper)
        self._parts: RecentValues[DatasetTraits] = RecentValues(_MAX_PARTS_REMEMBERED)

    def apply(self, item: Item) -> None:
        if self.may_draw:
            seed_globals(hash_key("record", item.key))
        record = reading(self.dataset.component.__getitem__, item.index)
        if not isinstance(record, Record):
            raise TypeError(f"the dataset returned {type(record).__name__}; it must return a Record")
        if _wants_single(record, self.task) and len(singles := split_media(record)) == 1:
            record = singles[0]
        item.record = record

    def at(self, indices: Iterable[int], skip: Skip) -> list[Item]:
        """Read the records at `indices`, for a look at the dataset outside the stream."""
        return self([Item(index, 0, skip.get(index)) for index in indices])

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


def missing_fields(record: Record, required: Iterable[str]) -> list[str]:
    """Those of the `required` fields that the record lacks. A video counts as an image."""

    def has(field: str) -> bool:
        if field == "image":
            return bool(split_media(record))
        if field == "captions":
            return len(record.captions) > 0
        if field in _ALSO_IN_EXTRA and record.extra.get(field) is not None:
            return True
        return getattr(record, field, record.extra.get(field)) is not None

    return [field for field in required if not has(field)]


def surplus_media(record: Record, task: TaskTraits) -> str | None:
    """What is wrong, if the record has several images or videos and the task takes only one."""
    count = len(split_media(record)) if _wants_single(record, task) else 0
    return (
        f"it has {count} images or videos, but the task takes one. Split the record." if count > 1 else None
    )


def _wants_single(record: Record, task: TaskTraits) -> bool:
    return record.has_lists and task.uses_pixels and not task.takes_lists

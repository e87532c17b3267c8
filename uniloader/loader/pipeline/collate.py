"""The last two stages of a worker: the task encodes each sample, and the rows become a `HostBatch`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from uniloader.io.images.media import media_identity
from uniloader.io.images.pixels import Pixels, copy_channel_first
from uniloader.loader.pipeline.stage import Item, Stage
from uniloader.loader.workers.request import Fault
from uniloader.loader.workers.shared_memory import LazyArray
from uniloader.structures import Batch, Dataset, Record
from uniloader.structures.traits import TaskTraits
from uniloader.structures.wrappers import locate, members_of
from uniloader.utils import activity
from uniloader.utils.errors import ConfigError
from uniloader.utils.global_rng import seed_globals
from uniloader.utils.keyed import hash_key

_ENCODE_SALT = hash_key("encode")


@dataclass
class Encode(Stage):
    """Fills in `encoded`, with what the task's `encode` returns."""

    task: TaskTraits

    def apply(self, item: Item) -> None:
        activity.enter("encode")
        seed_globals(item.key ^ _ENCODE_SALT)
        item.encoded = self.task.component.encode(item.sample, item.rng)


class Stack(NamedTuple):
    """Images or clips, padded into one `uint8` array."""

    pixels: Any
    sizes: list[tuple[int, int]]
    """Each one's height and width before the padding."""
    owners: list[tuple[int, ...]]
    """The number of each one's sample and, unless it is that sample's first, its own number there."""


@dataclass
class HostBatch:
    """A batch as it leaves a worker: on the CPU, and with its images not normalised yet."""

    batch: Batch
    stacks: dict[str, Stack]
    """Each by the key that it will have in the batch."""
    keys: list[tuple[str, int]]
    """For each sample, the key of its record and that of its random numbers."""
    faults: list[Fault] = field(default_factory=list)


@dataclass
class Collate:
    """Joins rows of encoded items into a batch. A row is a list of items, of one unless the task packs."""

    task_name: str
    dataset: Dataset
    task: TaskTraits

    def __call__(self, rows: Sequence[Sequence[Item]]) -> HostBatch:
        activity.enter("collate")
        items = [item for row in rows for item in row]
        seed_globals(hash_key("collate", *(item.key for item in items)))
        keys = [(item.sample.record.key, item.key) for item in items]
        batch = {"keys": [key for key, _ in keys], "group_ids": torch.tensor([*map(self._group_id, items)])}
        if len(items) > len(rows):
            batch["rows"] = torch.tensor([number for number, row in enumerate(rows) for _ in row])
        as_lists = self.task.takes_lists and any(item.record.has_lists for item in items)
        groups = _listed(items, batch) if as_lists else {"images": _single(items)}
        stacks = {name: stack for name in groups if (stack := self._stack(groups[name], items, batch))}
        for name, stack in stacks.items():
            batch[f"{name.removesuffix('s')}_sizes"] = torch.tensor(stack.sizes)
        if stacks and not as_lists:
            originals = [item.sample.original_size or item.sample.image.shape[-3:-1] for item in items]
            batch["original_sizes"] = torch.tensor(originals)
        batch.update(self.task.component.collate([item.encoded for item in items]))
        return HostBatch(batch, {name: stack for name, stack in stacks.items() if name not in batch}, keys)

    def _group_id(self, item: Item) -> int:
        def dataset_name() -> str:  # equal datasets in a list are still two
            holder, _ = locate(self.dataset, item.index)
            part = next((n for n, member in enumerate(members_of(self.dataset)) if member is holder), 0)
            return f"{part}:{type(holder).__name__}:{len(holder)}"

        record = item.sample.record
        return media_group(record) or hash_key(dataset_name(), record.key) >> 1

    def _stack(self, group: "list[_Entry]", items: Sequence[Item], batch: Batch) -> Stack | None:
        arrays = [entry.pixels for entry in group]
        if group and all(entry.mask is not None for entry in group):
            masks = [np.asarray(entry.mask) for entry in group]
            most = max(map(len, masks))
            batch["frame_mask"] = torch.from_numpy(np.stack([_padded(mask, most) for mask in masks]))
            arrays = [
                # Several clips of one video get an axis of their own.
                _padded(array.reshape(*mask.shape, *array.shape[1:]), most)
                if array is not None and mask.ndim == 2
                else array
                for array, mask in zip(arrays, masks, strict=True)
            ]
        shapes = (None if array is None else array.shape[:-3] for array in arrays)
        kinds = dict(zip(shapes, (entry.owner[0] for entry in group), strict=True))
        if len(kinds) > 1:
            found = ", ".join(f"{items[n].record.key} has {_in_words(kind)}" for kind, n in kinds.items())
            fix = "give those with no image `images=[]`" if None in kinds and self.task.takes_lists else None
            raise ConfigError(
                f"task {self.task_name}: samples of different kinds meet in one batch ({found}). "
                f"Give each kind a task of its own, or {fix or 'add SampleFrames to its TRANSFORMS'}."
            )
        if not kinds or None in kinds:
            return None
        sizes = [array.shape[-3:-1] for array in arrays]
        return Stack(_Padded(arrays, sizes, self.task.size_divisor or 1), sizes, [e.owner for e in group])


def media_group(record: Record) -> int | None:
    """A 63-bit number that is equal for records of one image or clip, or None if nothing identifies that."""
    identity = media_identity(record)
    return None if identity is None else hash_key(identity) >> 1


class _Entry(NamedTuple):
    owner: tuple[int, ...]
    pixels: Any
    mask: Any


def _single(items: Sequence[Item]) -> list[_Entry]:
    return [
        _Entry((n,), item.sample.image, item.sample.extra.get("frame_mask")) for n, item in enumerate(items)
    ]


def _listed(items: Sequence[Item], batch: Batch) -> dict[str, list[_Entry]]:
    """All samples' images one after another, and likewise their clips. The batch gets each sample's count."""
    groups: dict[str, list[_Entry]] = {"images": [], "videos": []}
    for number, sample in enumerate(item.sample for item in items):
        masks = sample.extra.get("frame_mask")
        masks = iter(masks or () if sample.record.has_lists else [masks])
        for place, pixels in enumerate([*sample.images, *sample.videos]):
            name, mask = ("images", None) if place < len(sample.images) else ("videos", next(masks, None))
            groups[name].append(_Entry((number, place) if place else (number,), pixels, mask))
    batch["image_counts"] = torch.tensor([len(item.sample.images) for item in items])
    batch["video_counts"] = torch.tensor([len(item.sample.videos) for item in items])
    return groups


class _Padded(LazyArray):
    """The arrays channel first, with zeros to their right and below. They are written once, into place."""

    dtype = np.dtype(np.uint8)

    def __init__(self, arrays: Sequence[Pixels], sizes: Sequence[tuple[int, int]], divisor: int) -> None:
        self._arrays = arrays
        height, width = (side + -side % divisor for side in map(max, zip(*sizes, strict=True)))
        self.shape = len(arrays), *arrays[0].shape[:-3], 3, height, width

    def write_into(self, out: Pixels) -> None:
        for target, array in zip(out, self._arrays, strict=True):
            height, width = array.shape[-3:-1]
            if (height, width) != target.shape[-2:]:
                target[..., height:, :] = 0
                target[..., :height, width:] = 0
            copy_channel_first(array, target[..., :height, :width])


def _padded(array: Any, rows: int) -> Any:
    missing = rows - len(array)
    return np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1)) if missing else array


def _in_words(frames: tuple[int, ...] | None) -> str:
    return "no image" if frames is None else f"{frames[0]} frames" if frames else "an image"

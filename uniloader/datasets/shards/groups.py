"""The formats whose images can only be read a group of rows at a time."""

import os
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any

import pyarrow as pa

from uniloader.datasets.shards.base import ShardedDataset, shard_files
from uniloader.datasets.shards.group_store import group_store
from uniloader.io import storage
from uniloader.io.storage.concurrency import RecentValues
from uniloader.io.storage.errors import bad_file

_USUAL_WINDOW = 4
_MAX_GROUPS, _MAX_GROUP_BYTES = 256, 1 << 28  # unless the samplers' windows have more


class GroupedDataset(ShardedDataset):
    """The base of the formats whose images can only be read a group of rows at a time.

    A subclass gives `read_group`. Each process keeps the groups that it used last. The workers of one
    process keep them in a `GroupStore`, so that each is read and held once.

    Args:
        files: A path, glob, brace range or list of them.
        suffix: A folder among them stands for its files that end in this.
    """

    default_sampler = "ShardShuffleSampler"

    def __init__(self, files: str | Sequence[str], suffix: str) -> None:
        self.files = shard_files(files, suffix)
        self._groups = _KeptGroups({})
        self._common_folder = posixpath.commonprefix(self.files).rpartition("/")[0]

    def read_group(self, file: int, group: int) -> pa.ChunkedArray:
        """Read the images of a `group` of `files[file]`: bytes, or structs of `bytes` and `path`."""
        raise NotImplementedError

    def make_room_for_shards(self, task: str, count: int) -> None:
        """Keep `count` groups for a `task` that reads so many at a time, however large they are."""
        self._groups = _KeptGroups(self._groups.windows | {task: count})

    def cell(self, file: int, group: int, position: int) -> Any:
        """One image of a group, as `read_group` gives it. The group is read if no worker has it."""
        return self._groups.get((file, group), lambda: self.read_group(file, group))[position].as_py()

    def row_key(self, file: int, row: int) -> str:
        """A key for rows that have none, which stays when the files move."""
        return f"{self.files[file][len(self._common_folder) + 1 :].partition('?')[0]}#{row}"


class _KeptGroups:
    """The groups of one dataset that this process used last, with room for the `windows` of its tasks."""

    def __init__(self, windows: dict[str, int]) -> None:
        least = max(_USUAL_WINDOW, sum(windows.values())) * 3 // 2  # a batch may run into the next window
        self._recent = RecentValues[pa.ChunkedArray](max(least, _MAX_GROUPS), least, _MAX_GROUP_BYTES)
        self.windows, self._store, self._name = windows, group_store(), os.urandom(16).hex()

    def __reduce__(self) -> tuple[Any, ...]:
        # Only a worker's copy shares the groups. Any other may be changed to read something else.
        return _KeptGroups, (self.windows,), vars(self) if get_spawning_popen() else None

    def get(self, key: tuple[int, int], read: Callable[[], pa.ChunkedArray]) -> pa.ChunkedArray:
        """Return a group, which is `read` unless this process or a fellow worker has it."""
        if os.getpid() == self._store.owner:  # it is no worker, and so has nobody to share with
            return self._recent.get(key, read)
        return self._recent.get(key, lambda: self._store.get(f"{self._name} {key}".encode(), read))


@dataclass(frozen=True, slots=True)
class GroupCell:
    """A `MediaRef` to one image in a group. `fallback` is the file to read if the cell has no bytes.

    In a cell of lists and structs, `steps` are the positions and names that lead to the image.
    """

    location: str
    dataset: GroupedDataset
    address: tuple[int, int, int]
    fallback: str | None = None
    steps: tuple[str | int, ...] = ()

    @property
    def cache_version(self) -> str | None:
        """The index's version, or None if there is a fallback, as only a read tells whether it is used."""
        return None if self.fallback else self.dataset.index.version

    def read(self) -> bytes:
        cell = self.dataset.cell(*self.address)
        for step in self.steps:
            cell = cell and cell[step]
        if data := (cell.get("bytes") if isinstance(cell, dict) else cell):
            return data
        if self.fallback:
            return storage.read_bytes(self.fallback)
        raise bad_file(self.location, "the row has no image. Remove it.")

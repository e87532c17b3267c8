"""The formats whose images can only be read a group of rows at a time."""

import functools
import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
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
        self._store, self._name_in_store = group_store(), os.urandom(16)
        self._windows: dict[str, int] = {}
        self._groups = _room_for(_USUAL_WINDOW)
        self._common_folder = posixpath.commonprefix(self.files).rpartition("/")[0]

    def read_group(self, file: int, group: int) -> pa.ChunkedArray:
        """Read the images of a `group` of `files[file]`: bytes, or structs of `bytes` and `path`."""
        raise NotImplementedError

    def keep_shards(self, task: str, count: int) -> None:
        """Keep `count` groups for a `task` that reads so many at a time, however large they are."""
        self._windows[task] = count
        self._groups = _room_for(max(_USUAL_WINDOW, sum(self._windows.values())))

    def cell(self, file: int, group: int, position: int) -> Any:
        """One image of a group, as `read_group` gives it. The group is read if no worker has it."""
        return self._groups.get((file, group), lambda: self._group(file, group))[position].as_py()

    def row_key(self, file: int, row: int) -> str:
        """A key for rows that have none, which stays when the files move."""
        return f"{self.files[file][len(self._common_folder) + 1 :].partition('?')[0]}#{row}"

    def _group(self, file: int, group: int) -> pa.ChunkedArray:
        read = functools.partial(self.read_group, file, group)
        if os.getpid() == self._store.owner:  # it is no worker, and so has nobody to share with
            return read()
        return self._store.get(b"%b %d %d" % (self._name_in_store, file, group), read)


def _room_for(window: int) -> RecentValues[pa.ChunkedArray]:
    least = window * 3 // 2  # a batch may run into the next window
    return RecentValues(max(least, _MAX_GROUPS), least, _MAX_GROUP_BYTES)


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

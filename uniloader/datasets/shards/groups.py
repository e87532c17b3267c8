"""The formats whose images can only be read a group of rows at a time."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from uniloader.datasets.shards.base import ShardedDataset, shard_files
from uniloader.io import storage
from uniloader.io.storage.concurrency import RecentValues
from uniloader.io.storage.errors import bad_file

# A shuffle window of four groups always fits, with room for a batch that runs into the next window.
_MIN_GROUPS, _MAX_GROUPS, _MAX_GROUP_BYTES = 6, 256, 1 << 28


class GroupedDataset(ShardedDataset):
    """The base of the formats whose images can only be read a group of rows at a time.

    A subclass gives `read_group`. Each process keeps the groups that it used last.

    Args:
        files: A path, glob, brace range or list of them.
        suffix: A folder among them stands for its files that end in this.
    """

    default_sampler = "ShardShuffleSampler"

    def __init__(self, files: str | Sequence[str], suffix: str) -> None:
        self.files = shard_files(files, suffix)
        self._groups: RecentValues[pa.ChunkedArray] = RecentValues(_MAX_GROUPS, _MIN_GROUPS, _MAX_GROUP_BYTES)
        self._common_folder = posixpath.commonprefix(self.files).rpartition("/")[0]

    def read_group(self, file: int, group: int) -> pa.ChunkedArray:
        """Read the images of a `group` of `files[file]`: bytes, or structs of `bytes` and `path`."""
        raise NotImplementedError

    def cell(self, file: int, group: int, position: int) -> Any:
        """One image of a group, as `read_group` gives it. The group is read if this process lacks it."""
        return self._groups.get((file, group), lambda: self.read_group(file, group))[position].as_py()

    def row_key(self, file: int, row: int) -> str:
        """A key for rows that have none, which stays when the files move."""
        return f"{self.files[file][len(self._common_folder) + 1 :].partition('?')[0]}#{row}"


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

"""The members of zip and tar files, found through a sorted table of names that lies in the index cache."""

import bisect
import functools
import io
from typing import Any, BinaryIO

import pyarrow as pa

from uniloader.io.storage import local, remote, zip_format
from uniloader.io.storage.concurrency import RecentValues
from uniloader.io.storage.errors import MissingFileError
from uniloader.io.storage.index_cache import cached_index, table_of
from uniloader.io.storage.ranged_file import open_ranged
from uniloader.io.storage.settings import storage_settings
from uniloader.io.storage.tar_format import tar_members
from uniloader.io.storage.zip_format import Member
from uniloader.utils import paths

_SCHEMA = pa.schema({"name": pa.large_string(), **dict.fromkeys(Member._fields[1:], pa.int64())})
_MAX_ARCHIVES = 4096  # each costs a memory map, and no descriptor

_archives: RecentValues["Archive"] = RecentValues(_MAX_ARCHIVES)
_remote_stamps: RecentValues[tuple[tuple[int, str] | None, Any]] = RecentValues(_MAX_ARCHIVES)


def open_archive(location: str) -> "Archive | None":
    """The archive at `location`, or None if there is none. A store is asked once per loader."""
    if paths.is_url(location):
        settings = storage_settings()  # kept with the value, so that its id stays its own
        stamp, _ = _remote_stamps.get((location, id(settings)), lambda: (_stamp(remote, location), settings))
    else:
        stamp = _stamp(local, location)
    return None if stamp is None else _archives.get((location, stamp), lambda: Archive(location, stamp))


def _stamp(backend: Any, location: str) -> tuple[int, str] | None:
    try:
        return backend.stamp(location)
    except MissingFileError:
        return None


class Archive:
    """A zip or tar file as a backend: it has the functions of `local` and `remote`, for its members."""

    def __init__(self, location: str, stamp: tuple[int, str]) -> None:
        self._location, self._version = location, f"{stamp[0]}-{stamp[1]}"
        self._is_zip = location.lower().endswith(".zip")
        self._backend = remote if paths.is_url(location) else local  # archives do not nest
        self._read = functools.partial(self._backend.read_bytes, location)
        table = cached_index("archive-1", _SCHEMA, self._sorted_members, [(location, stamp)]).table
        self._count = len(table)
        if self._count:
            names, *numbers = (column.chunk(0) for column in table.columns)
            self._name_starts = memoryview(names.buffers()[1]).cast("B").cast("q")
            self._name_bytes = memoryview(names.buffers()[2] or b"")
            self._numbers = [memoryview(column.buffers()[1]).cast("B").cast("q") for column in numbers]

    def open_binary(self, name: str) -> BinaryIO:
        """A new seekable file over a member. A compressed one is inflated in memory."""
        member = self._member(name)
        if member.method != zip_format.STORED:
            return io.BytesIO(self.read_bytes(name, 0, None))
        start = self._data_offset(member)
        return open_ranged(lambda offset, length: self._read(start + offset, length), member.size)

    def read_bytes(self, name: str, offset: int, length: int | None) -> bytes:
        """A member, or a part of it. A whole member of a zip is held against its checksum."""
        member = self._member(name)
        end = member.size if length is None else min(member.size, offset + length)
        if self._is_zip and (member.method != zip_format.STORED or end - offset == member.size):
            return zip_format.read_member(self._read, member, f"{self._location}@/{name}")[offset:end]
        return self._read(self._data_offset(member) + offset, max(0, end - offset))

    def stamp(self, name: str) -> tuple[int, str]:
        """A member's size, and the archive's version."""
        return 0 if self.is_folder(name) else self._member(name).size, self._version

    def exists(self, name: str) -> bool:
        """Whether `name` is a member or a folder."""
        return self._row(name) is not None or self.is_folder(name)

    def is_folder(self, name: str) -> bool:
        """Whether members lie below `name`. The empty name is the root."""
        return not name or bool(self._rows_below(name))

    def list_files(self, folder: str, recursive: bool) -> list[str]:
        """The members below `folder`, relative to it."""
        skip = len(folder) + 1 if folder else 0
        names = dict.fromkeys(self._name(row).decode()[skip:] for row in self._rows_below(folder))
        return [name for name in names if recursive or "/" not in name]

    def _name(self, row: int) -> bytes:
        return self._name_bytes[self._name_starts[row] : self._name_starts[row + 1]].tobytes()

    def _row(self, name: str) -> int | None:
        wanted = name.encode(errors="replace")
        row = bisect.bisect_right(range(self._count), wanted, key=self._name) - 1  # a repeated name's last
        return row if row >= 0 and self._name(row) == wanted else None

    def _rows_below(self, folder: str) -> range:
        rows, prefix = range(self._count), folder.encode(errors="replace")
        if not folder:
            return rows
        first, end = (bisect.bisect_left(rows, prefix + after, key=self._name) for after in (b"/", b"0"))
        return rows[first:end]  # "0" is the character after "/"

    def _member(self, name: str) -> Member:
        if (row := self._row(name)) is None:
            example = f", but has {self._name(0).decode()}" if self._count else ""
            raise MissingFileError.at(f"{self._location}@/{name}", f"the archive has no such member{example}")
        return Member(name, *(column[row] for column in self._numbers))

    def _data_offset(self, member: Member) -> int:
        if not self._is_zip:
            return member.offset
        return zip_format.data_offset(self._read, member, f"{self._location}@/{member.name}")

    def _sorted_members(self) -> list[pa.RecordBatch]:
        list_members = zip_format.zip_members if self._is_zip else tar_members
        with self._backend.open_binary(self._location) as file:
            table = table_of((Member(*member) for member in list_members(file, self._location)), _SCHEMA)
        return table.sort_by("name").combine_chunks().to_batches()

"""Values that many processes add to a folder at once, with no lock and without a file for each.

Each writer appends to a pair of files of its own: the values to `NAME.data`, and then a `_RECORD` for each to
`NAME.keys`. Nothing is rewritten, and a value counts only if it has its checksum. So a kill, a full disk,
damage or deletion costs no more than the values that it touches.
"""

import io
import os
import struct
import threading
import uuid
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from uniloader.io.storage.index_cache import unwritable_index
from uniloader.utils.logs import get_logger

logger = get_logger(__name__)

_RECORD = struct.Struct("<16sQQQQ")  # the key, the subject, the value's offset, length and checksum
_PROCESS = uuid.uuid4().hex[:16]  # a fork shares it, but has other threads

_Record = tuple[bytes, int, int, int, int]


class Entry(NamedTuple):
    """A `value` under a `key` of 16 bytes. Its `subject` is the same for all versions of a thing."""

    key: bytes
    subject: int
    value: bytes


class Journal:
    """The values on these `subjects` in the folders that have been `read`."""

    def __init__(self, subjects: Collection[int]) -> None:
        self._subjects = subjects
        self._records: dict[str, list[_Record]] = {}  # by a writer's files, without their suffix
        self._counts = Counter[str]()  # of each writer's records that have been read, on any subject
        self._places: dict[bytes, list[tuple[str, _Record]]] = {}
        self._open: tuple[str, io.FileIO, int] | None = None
        self._damaged: set[str] = set()

    def __contains__(self, key: bytes) -> bool:
        return bool(self._places.get(key))

    def close(self) -> None:
        """Close the file that `get` has left open."""
        if self._open:
            self._open[1].close()
        self._open = None

    def read(self, folder: Path) -> None:
        """Learn which values have been added to `folder` since the last call."""
        try:
            with suppress(FileNotFoundError):
                writers = [
                    name.removesuffix(".keys") for name in os.listdir(folder) if name.endswith(".keys")
                ]
                for writer in sorted(writers):
                    self._read_keys(f"{folder}/{writer}")
        except OSError as error:
            raise unwritable_index(folder, error) from error

    def add(self, folder: Path, entries: Iterable[Entry]) -> None:
        """Keep `entries` in `folder`."""
        writer, records = f"{folder}/{_PROCESS}-{threading.get_native_id()}", []
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with open(f"{writer}.data", "ab") as file:
                for key, subject, value in entries:
                    records.append((key, subject, file.tell(), len(value), _checksum(key, value)))
                    file.write(value)
            with open(f"{writer}.keys", "ab") as file:
                if torn := file.tell() % _RECORD.size:  # the disk was full
                    file.truncate(file.tell() - torn)
                file.write(b"".join(_RECORD.pack(*record) for record in records))
            self._read_keys(writer)
        except OSError as error:
            raise unwritable_index(folder, error) from error
        self.close()  # the file may have grown, or be another

    def get(self, key: bytes) -> bytes | None:
        """The value under `key`, or None if there is no sound one."""
        places = self._places.get(key, [])
        while places:
            writer, (_, _, offset, length, checksum) = places[-1]
            try:
                value = self._bytes(writer, offset, length)
                if _checksum(key, value) == checksum:
                    return value
                problem = "a wrong checksum"
            except OSError as error:
                problem = str(error.strerror)
            places.pop()
            if not places and writer not in self._damaged:
                self._damaged.add(writer)
                logger.warning("%s.data is damaged or gone (%s). What it lacks is rebuilt.", writer, problem)
        return None

    def remove_outdated(self, keys: Collection[bytes]) -> None:
        """Delete the files that hold only values on its subjects, under none of their present `keys`."""
        for writer, records in self._records.items():
            if 0 < len(records) == self._counts[writer] and not any(record[0] in keys for record in records):
                for suffix in ("keys", "data"):
                    Path(f"{writer}.{suffix}").unlink(missing_ok=True)

    def _read_keys(self, writer: str) -> None:
        with suppress(FileNotFoundError), open(f"{writer}.keys", "rb") as file:
            if (
                os.fstat(file.fileno()).st_size < self._counts[writer] * _RECORD.size
            ):  # deleted, and begun anew
                del self._counts[writer], self._records[writer]
            file.seek(self._counts[writer] * _RECORD.size)
            count = len(new := file.read()) // _RECORD.size
            ours = [
                record
                for record in _RECORD.iter_unpack(new[: count * _RECORD.size])
                if record[1] in self._subjects
            ]
            self._counts[writer] += count
            self._records.setdefault(writer, []).extend(ours)
            for record in ours:
                self._places.setdefault(record[0], []).append((writer, record))

    def _bytes(self, writer: str, offset: int, length: int) -> bytes:
        if not self._open or self._open[0] != writer or self._open[2] < offset + length:
            self.close()
            file = io.FileIO(f"{writer}.data")
            self._open = writer, file, os.fstat(file.fileno()).st_size
        _, file, size = self._open
        if offset + length > size:  # a damaged record may hold any numbers
            return b""
        value = os.pread(file.fileno(), length, offset)
        while len(value) < length and (
            more := os.pread(file.fileno(), length - len(value), offset + len(value))
        ):
            value += more
        return value


def _checksum(key: bytes, value: bytes) -> int:
    return xxhash.xxh3_64_intdigest(value, int.from_bytes(key[:8]) ^ int.from_bytes(key[8:]))

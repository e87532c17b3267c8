"""The one way to bytes, for annotations and media alike. A location is a string.

A missing or unreadable file is a `DataError` that names it.
"""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from uniloader.utils.errors import DataError


class Stamp(NamedTuple):
    """A file's size, and a text that changes whenever its content may have."""

    size: int
    version: str


@contextmanager
def _named_errors(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"cannot read {location}: {error.strerror}. Check the path, and DATA_ROOT."
        ) from error


def open_binary(location: str) -> BinaryIO:
    """A new seekable file, for the caller to close."""
    with _named_errors(location):
        return open(location, "rb")


def read_bytes(location: str, offset: int = 0, length: int | None = None) -> bytes:
    """The whole file, or `length` bytes from `offset`."""
    with _named_errors(location), open(location, "rb") as file:
        file.seek(offset)
        return file.read(-1 if length is None else length)


def stamp(location: str) -> Stamp:
    with _named_errors(location):
        status = os.stat(location)
    return Stamp(status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


def exists(location: str) -> bool:
    return os.path.exists(location)


def is_folder(location: str) -> bool:
    return os.path.isdir(location)


def list_files(folder: str, recursive: bool = False) -> list[str]:
    """The names of the files in `folder`, relative to it and sorted. Hidden files are left out."""
    if not is_folder(folder):
        raise DataError(f"there is no folder {folder}. Check the path, and DATA_ROOT.")
    names = glob.glob("**" if recursive else "*", root_dir=folder, recursive=True)
    return sorted(name for name in names if os.path.isfile(os.path.join(folder, name)))


def expand(files: str | Sequence[str]) -> list[str]:
    """The files that a path, a glob or a list of these names, each glob's in sorted order."""
    found = []
    for pattern in [files] if isinstance(files, str) else files:
        matches = [pattern] if exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not matches:
            raise DataError(f"no file matches {pattern}. Check the path, and DATA_ROOT.")
        found += matches
    return found

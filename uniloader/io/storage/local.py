"""Files on a mounted disk. No descriptor outlives a read, so there is none to share or to run out of."""

import errno
import glob
import os
from typing import BinaryIO

from uniloader.io.storage.errors import MissingFileError
from uniloader.utils.errors import ResourceError, UserError, WrongPathError

_NOT_THE_FILES_FAULT = {
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.ENOTCONN,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.EHOSTDOWN,
}
_SURELY_FITS_IN_MEMORY = 1 << 24

exists = os.path.exists
is_folder = os.path.isdir


def _named(path: str, error: OSError | ValueError) -> UserError:
    if not isinstance(error, OSError):
        return MissingFileError.at(repr(path), "no file can have this name")
    if error.errno in _NOT_THE_FILES_FAULT:
        return ResourceError(f"cannot read {path}: {error.strerror}. Check the mount, and `ulimit -n`.")
    kind = MissingFileError if isinstance(error, FileNotFoundError | NotADirectoryError) else WrongPathError
    return kind(f"cannot read {path}: {error.strerror}. Check the path, and DATA_ROOT.")


def open_binary(path: str) -> BinaryIO:
    """Open a file for reading."""
    try:
        return open(path, "rb")
    except (OSError, ValueError) as error:
        raise _named(path, error) from error


def read_bytes(path: str, offset: int, length: int | None) -> bytes:
    """Read up to `length` bytes from `offset`; with None, the rest of the file."""
    try:
        with open(path, "rb", buffering=0) as file:
            if offset:
                file.seek(offset)
            if length is None:
                return file.readall()
            if length > _SURELY_FITS_IN_MEMORY:
                length = max(0, min(length, os.fstat(file.fileno()).st_size - offset))
            data = file.read(length)
            while len(data) < length and (more := file.read(length - len(data))):
                data += more
            return data
    except (OSError, ValueError) as error:
        raise _named(path, error) from error


def stamp(path: str) -> tuple[int, str]:
    """A file's size, and its times of change as its version."""
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:
        raise _named(path, error) from error
    return status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}"


def list_files(folder: str, recursive: bool) -> list[str]:
    """The names of the files in `folder`, relative to it."""
    names = glob.glob("**" if recursive else "*", root_dir=folder, recursive=True)
    return [name for name in names if os.path.isfile(os.path.join(folder, name))]

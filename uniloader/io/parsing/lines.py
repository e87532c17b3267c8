"""Text files, read line by line in bounded memory, however an editor or a spreadsheet saved them."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from uniloader.io import storage
from uniloader.io.parsing.bad_rows import BadRows
from uniloader.utils.errors import DataError

MAX_LINE_LENGTH = 1 << 24  # characters

_HEAD_BYTES = 8
_GZIP = b"\x1f\x8b"
_PACKED_FORMATS = {
    _GZIP: "a gzip file. Unpack it",
    b"\x28\xb5\x2f\xfd": "a zstd file. Unpack it",
    b"\xfd7zXZ": "an xz file. Unpack it",
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or export it as CSV",
}


class EncodingError(DataError):
    """A file's bytes are not text in the encoding that was tried."""


Opener = Callable[[str], AbstractContextManager[Any]]


@contextmanager
def open_unpacked(location: str) -> Iterator[Any]:
    """Open a file for reading its bytes or, if it is gzipped, those that it holds."""
    with storage.open_binary(location) as file:
        is_packed = file.read(len(_GZIP)) == _GZIP
        file.seek(0)
        try:
            yield gzip.GzipFile(fileobj=file) if is_packed else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{location}: broken gzip ({error}). Copy the file again.") from None


def read_lines(
    location: str, bad_rows: BadRows | None = None, opener: Opener | None = None
) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, trimmed, after its number in the file (from 1)."""
    for number, line in enumerate(raw_lines(location, bad_rows=bad_rows, opener=opener), 1):
        if line := line.strip():
            yield number, line


def raw_lines(
    location: str,
    encoding: str = "utf-8",
    advice: str = "",
    bad_rows: BadRows | None = None,
    opener: Opener | None = None,
) -> Iterator[str]:
    """Every line, with its LF, CRLF or CR turned into LF. A byte order mark overrules `encoding`.

    Args:
        advice: Another fix than saving the file again, for the message about a wrong encoding.
        bad_rows: Takes each line that does not decode, which then comes as an empty one.
        opener: Opens the file in place of the storage, as `open_unpacked` does.
    """
    with (opener or storage.open_binary)(location) as file:
        encoding = _encoding_of(file.read(_HEAD_BYTES), location) or encoding
        file.seek(0)
        # Bad bytes become surrogates, and so are found on their own line rather than when a block is read.
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        number = 1

        def undecodable() -> EncodingError:
            return EncodingError(
                f"{location}, line {number}: the text is not valid {encoding.upper()}. "
                f"Save the file with the encoding UTF-8{advice}."
            )

        try:
            while line := text.readline(MAX_LINE_LENGTH + 1):
                if len(line) > MAX_LINE_LENGTH or "\0" in line:
                    raise _not_a_line(line, f"{location}, line {number}")
                if not line.isascii():
                    line = line.lstrip("\ufeff")  # on any line, as joined files keep their marks
                    try:
                        line.encode()
                    except UnicodeError:
                        if bad_rows is None:
                            raise
                        bad_rows.add(location, number, undecodable())
                        line = "\n"
                yield line
                number += 1
        except UnicodeError:
            raise undecodable() from None


def _encoding_of(head: bytes, location: str) -> str | None:
    for magic, advice in _PACKED_FORMATS.items():
        if head.startswith(magic):
            raise DataError(f"{location}: this is not text, but {advice}.")
    encoding = json.detect_encoding(head)  # it names a byte order only where it guesses, for lack of a mark
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16", "utf-32": "utf-32"}.get(encoding)


def _not_a_line(line: str, where: str) -> DataError:
    if "\0" in line:
        return DataError(
            f"{where}: there are NUL bytes, so this is a binary file, or UTF-16 with no byte order mark. "
            "Save it as text with the encoding UTF-8."
        )
    return DataError(
        f"{where}: the line is longer than the limit of {MAX_LINE_LENGTH:,} characters. "
        "Put each record on a line of its own, or check that this is the right format."
    )

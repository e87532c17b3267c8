"""Files with one JSON object per line."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jsonlines
import pyarrow as pa
import pyarrow.json

from uniloader.io.parsing.lines import read_lines
from uniloader.utils.errors import DataError

Line = tuple[int, str]

_BLOCK_LENGTH = 1 << 21


def read_objects(location: str, lines: Iterable[Line] | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """The object on each line of the file, or on each of its given `lines`, after the line's number."""
    numbered, texts = itertools.tee(read_lines(location) if lines is None else lines)
    reader = jsonlines.Reader(text for _, text in texts)
    for number, text in numbered:
        try:
            entry = reader.read(type=dict)
        except (jsonlines.InvalidLineError, RecursionError) as error:
            cause = f" ({error.__cause__.msg})" if hasattr(error.__cause__, "msg") else ""  # type: ignore[union-attr]
            raise DataError(
                f"{location}, line {number}: broken JSON, or not an object{cause}: {text!r:.60}. "
                "Each line must hold one whole {...}. Fix the line, or check that this is the right format."
            ) from None
        yield number, entry


def line_blocks(location: str) -> Iterator[list[Line]]:
    """The file's numbered lines, a few megabytes at a time."""
    block, length = [], 0
    for line in read_lines(location):
        block.append(line)
        length += len(line[1])
        if length >= _BLOCK_LENGTH:
            yield block
            block, length = [], 0
    if block:
        yield block


def parse_columns(lines: Sequence[Line], schema: pa.Schema) -> list[pa.Array] | None:
    """The lines' fields by pyarrow's faster parser, or None unless every line has them all, with these types.

    `read_objects` can then say what is wrong, and where.
    """
    if not all(text[0] == "{" and text[-1] == "}" for _, text in lines):
        return None
    data = "\n".join([text for _, text in lines]).encode()
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except pa.ArrowInvalid:
        return None
    if len(table) != len(lines) or any(column.null_count for column in table.columns):
        return None
    return [column.combine_chunks() for column in table.columns]

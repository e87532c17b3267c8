"""JSON annotation files, read whole, as a stream or line by line, and the fields of their entries."""

import codecs
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ijson
import jsonlines
import numpy as np
import pyarrow as pa
import pyarrow.json

from uniloader.io import storage
from uniloader.io.parsing.bad_rows import BadRows
from uniloader.io.parsing.lines import MAX_LINE_LENGTH, open_unpacked, read_lines
from uniloader.utils.errors import DataError, printable

Line = tuple[int, str]

_KINDS = {str: "text", int: "a whole number", float: "a number", list: "a list", dict: "an object"}
_REQUIRED: Any = object()
_EXACT_FLOATS = 2**53
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_SHAPES = {"start_array": "a list", "start_map": "an object"}
_NO_JSON = {
    r"^lexical error.*[:,\[] ?-?(NaN|Infinity)\b": "JSON has no NaN or Infinity: write null.",
    r"^parse error: integer overflow": "A whole number is over 64 bits: write it as text.",
}
_BLOCK_LENGTH = 1 << 21
_HEAD_BYTES = 4096
_MAX_DEPTH = 512
_STREAM_BYTES = 1 << 19
_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def read_json(location: str) -> Any:
    """Parse a whole JSON file."""
    try:
        return json.loads(storage.read_bytes(location))  # given bytes, it detects the encoding and a BOM
    except json.JSONDecodeError as error:
        raise DataError(
            f"{location}, line {error.lineno}, column {error.colno}: broken JSON ({error.msg}). "
            "Fix the file, or copy it again if it was cut short."
        ) from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{location}: not readable as JSON ({error}). Save it as UTF-8 JSON.") from None


def as_object(entry: Any, where: str) -> dict[str, Any]:
    """The `entry`, if it is a JSON object. Anything else is a `DataError` that begins with `where`."""
    if not isinstance(entry, dict):
        raise DataError(f"{where}: expected a JSON object, got {entry!r:.60}. Is this the right format?")
    return entry


def field(
    entry: Any,
    names: str | tuple[str, ...],
    kinds: type | tuple[type, ...],
    where: str,
    default: Any = _REQUIRED,
) -> Any:
    """The value of a JSON object under the first of `names` that it has, and that is not null.

    Args:
        entry: What should be an object.
        kinds: The types that the value may have.
        where: The file and the entry's place in it, for messages.
        default: The result if no name is there. Without one, that is a `DataError`.
    """
    as_object(entry, where)
    names = (names,) if isinstance(names, str) else names
    for name in names:
        value = entry.get(name)
        if value is None:
            continue
        if isinstance(value, kinds):
            return value
        allowed = kinds if isinstance(kinds, tuple) else (kinds,)
        if int in allowed and isinstance(value, float) and value.is_integer():
            if abs(value) < _EXACT_FLOATS:  # pandas writes 42 as 42.0 once a column has had a gap
                return int(value)
            raise DataError(f'{where}: "{name}" {value} may have lost digits. Write it as an integer.')
        expected = " or ".join(_KINDS[kind] for kind in allowed if kind is not int or float not in allowed)
        raise DataError(f'{where}: "{name}" should be {expected}, not {value!r:.60}. Fix the entry.')
    if default is _REQUIRED:
        raise DataError(f'{where}: "{names[0]}" is missing. Add it, or check that this is the right format.')
    return default


def id_field(entry: Any, names: str | tuple[str, ...], where: str, default: Any = _REQUIRED) -> str:
    """A `field` that identifies something by a number or a text, as a text."""
    return str(field(entry, names, (int, str), where, default))


def texts_field(entry: Any, names: str | tuple[str, ...], where: str, default: Any = _REQUIRED) -> list[str]:
    """A `field` that holds one text or a list of them, as a list."""
    return as_texts(field(entry, names, (str, list), where, default), where)


def as_texts(value: str | list[Any], where: str) -> list[str]:
    """One text or a list of them, as a list. Anything else in the list is a `DataError`."""
    texts = [value] if isinstance(value, str) else value
    for text in texts:
        if not isinstance(text, str):
            raise DataError(f"{where}: expected a text or a list of texts, got {value!r:.60}. Fix the entry.")
        if not text.isascii() and (half := _SURROGATE.search(text)):
            raise DataError(f"{where}: the text holds {half[0]!r}, half of a Unicode character. Remove it.")
    return texts


def size_fields(entry: Any, where: str) -> tuple[int, int]:
    """An entry's "height" and "width" in pixels. One that is absent is 0."""
    sides = {name: field(entry, name, (int, float), where, 0) for name in ("height", "width")}
    for name, pixels in sides.items():
        if not 0 <= pixels < 2**31:
            raise DataError(f'{where}: "{name}" is {pixels!r:.60}. Give a number of pixels, or leave it out.')
    return int(sides["height"]), int(sides["width"])


def stream_list(location: str, key: str | None = None) -> Iterator[Any]:
    """The items of the list that is the document, or of the one under its `key`, if it has that."""
    _require_shape(location, "start_map" if key else "start_array")
    with open_as_utf8(location) as file:
        yield from ijson.items(file, f"{key}.item" if key else "item", buf_size=_STREAM_BYTES, use_float=True)


def stream_object(location: str) -> Iterator[tuple[str, Any]]:
    """The keys and values of the object that is the document."""
    _require_shape(location, "start_map")
    with open_as_utf8(location) as file:
        yield from ijson.kvitems(file, "", buf_size=_STREAM_BYTES, use_float=True)


def stream_rows(location: str, bad_rows: BadRows) -> Iterator[tuple[str, Any]]:
    """The rows of a JSON list or of JSON lines, gzipped or not, each after its place, such as "line 7"."""
    with open_unpacked(location) as file:
        head = file.read(_HEAD_BYTES)
    if head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("["):
        return ((f"row {number}", row) for number, row in enumerate(stream_list(location)))
    lines = read_lines(location, bad_rows, open_unpacked)
    return ((f"line {number}", row) for number, row in read_objects(location, lines, bad_rows))


def first_key(location: str) -> str | None:
    """The document's first key, if it is an object that has one."""
    return next((value for event, value in _opening(location) if event == "map_key"), None)


def _opening(location: str) -> list[tuple[str, Any]]:
    with open_as_utf8(location) as file:
        return list(itertools.islice(ijson.basic_parse(file), 2))


def _require_shape(location: str, event: str) -> None:
    if _opening(location)[0][0] != event:
        raise DataError(f"{location}: the document should be {_SHAPES[event]}. Is this the right format?")


class _Bounded:
    """A JSON stream that refuses deep nesting and huge values, on which ijson's cost grows quadratically."""

    def __init__(self, read: Callable[[int], bytes], location: str) -> None:
        self._read, self._location = read, location
        self._depth = self._value_length = 0
        self._in_text, self._open_escape = False, b""

    def read(self, size: int) -> bytes:
        """The next bytes of the document."""
        block = self._read(size)
        plain = (self._open_escape + block).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if plain.endswith(b"\\") else b""
        pieces = plain.translate(_DEPTH_STEPS, _NO_STRUCTURE).replace(b'""', b"").split(b'"')
        steps = np.frombuffer(b"".join(pieces[self._in_text :: 2]), np.int8)
        goes_on = b'"' not in plain and (self._in_text or b"," not in plain)
        self._value_length = self._value_length + len(block) if goes_on else 0
        if self._depth + steps.cumsum().max(initial=0) > _MAX_DEPTH or self._value_length > MAX_LINE_LENGTH:
            raise DataError(
                f"{self._location}: the JSON is nested over {_MAX_DEPTH} deep, or has a value of over "
                f"{MAX_LINE_LENGTH:,} bytes. Remove that entry, or check that this is the right format."
            )
        self._depth += int(steps.sum())
        self._in_text ^= len(pieces) % 2 == 0
        return block


@contextmanager
def open_as_utf8(location: str) -> Iterator[Any]:
    """The file as UTF-8 without a byte order mark, which is the only input that ijson takes."""
    with open_unpacked(location) as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        try:
            text = codecs.getreader(encoding)(file)
            yield _Bounded(file.read if encoding == "utf-8" else lambda n: text.read(n, n).encode(), location)
        except (ijson.JSONError, ValueError) as error:
            detail = error.args[0]
            reason = detail.decode(errors="replace") if isinstance(detail, bytes) else str(error)
            context = printable(" ".join(reason.replace("(right here) ------^", "").split()))
            cause = next((f" {fix}" for sign, fix in _NO_JSON.items() if re.search(sign, context)), "")
            raise DataError(
                f"{location}: broken JSON ({context:.160}).{cause} Fix the file and save it as UTF-8, "
                "or copy it again if it was cut short."
            ) from None


def read_objects(
    location: str, lines: Iterable[Line] | None = None, bad_rows: BadRows | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The object on each line of the file, or on each of its given `lines`, after the line's number.

    A line that holds none is left to `bad_rows`, or else is a `DataError`.
    """
    numbered, texts = itertools.tee(read_lines(location, bad_rows) if lines is None else lines)
    reader = jsonlines.Reader(text for _, text in texts)
    for number, text in numbered:
        try:
            entry = reader.read(type=dict)
        except (jsonlines.InvalidLineError, RecursionError) as error:
            cause = f" ({error.__cause__.msg})" if isinstance(error.__cause__, json.JSONDecodeError) else ""
            problem = DataError(
                f"{location}, line {number}: broken JSON, or not an object{cause}: {text!r:.60}. "
                "Each line must hold one whole {...}. Fix the line, or check that this is the right format."
            )
            if bad_rows is None:
                raise problem from None
            bad_rows.add(location, number, problem)
        else:
            yield number, entry


def line_blocks(location: str, bad_rows: BadRows | None = None) -> Iterator[list[Line]]:
    """The file's numbered lines, a few megabytes at a time."""
    block, length = [], 0
    for line in read_lines(location, bad_rows):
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

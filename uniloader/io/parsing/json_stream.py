"""JSON files that are too large to parse whole, read one entry at a time."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from uniloader.io import storage
from uniloader.utils.errors import DataError, printable

_SHAPES = {"start_array": "a list", "start_map": "an object"}


def stream_list(location: str, key: str | None = None) -> Iterator[Any]:
    """The items of the list that is the document, or of the one under its `key`, if it has that."""
    import ijson

    _require_shape(location, "start_map" if key else "start_array")
    with _utf8(location) as file:
        yield from ijson.items(file, f"{key}.item" if key else "item", use_float=True)


def stream_object(location: str) -> Iterator[tuple[str, Any]]:
    """The keys and values of the object that is the document."""
    import ijson

    _require_shape(location, "start_map")
    with _utf8(location) as file:
        yield from ijson.kvitems(file, "", use_float=True)


def first_key(location: str) -> str | None:
    """The document's first key, if it is an object that has one."""
    return next((value for event, value in _opening(location) if event == "map_key"), None)


def _opening(location: str) -> list[tuple[str, Any]]:
    import ijson

    with _utf8(location) as file:
        return [event for _, event in zip(range(2), ijson.basic_parse(file), strict=False)]


def _require_shape(location: str, event: str) -> None:
    if _opening(location)[0][0] != event:
        raise DataError(f"{location}: the document should be {_SHAPES[event]}. Is this the right format?")


@contextmanager
def _utf8(location: str) -> Iterator[Any]:
    import ijson

    with storage.open_binary(location) as file:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        try:
            yield file if encoding == "utf-8" else _Recoded(codecs.getreader(encoding)(file))
        except (ijson.JSONError, UnicodeError) as error:
            reason = (
                error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            )
            context = printable(" ".join(reason.replace("(right here) ------^", "").split()))
            raise DataError(
                f"{location}: broken JSON ({context:.160}). Fix the file and save it as UTF-8, "
                "or copy it again if it was cut short."
            ) from None


class _Recoded:
    """UTF-8 without a byte order mark, the only input that the parser takes."""

    def __init__(self, text: codecs.StreamReader) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        return self._text.read(size, size).encode()

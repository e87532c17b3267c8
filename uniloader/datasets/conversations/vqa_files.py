"""The entries of a VQA file, wherever it keeps them: in a list, under a key, by id, or one on each line."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import ijson

from uniloader.datasets.splits import listed
from uniloader.io.parsing.json_files import as_object, open_as_utf8, read_objects, stream_list, stream_object
from uniloader.io.parsing.lines import open_unpacked, read_lines
from uniloader.utils.errors import DataError

_LISTS = {"QUESTIONS": ("questions", "data"), "ANNOTATIONS": ("annotations",)}
_ENTRY_FIELDS = {"question_id", "question", "imageId"}
_PEEK_BYTES = 64


class Entry(NamedTuple):
    """One object of a file, and its `place` there, such as `questions[7]`."""

    place: str
    fields: dict[str, Any]


def read_entries(location: str, option: str) -> Generator[Entry, None, None]:
    """Yield the entries of the file that is given as the `option` QUESTIONS or ANNOTATIONS.

    An entry that lies under its id gets that as its `question_id`.
    """
    for place, value in _values(location, option):
        yield Entry(place, as_object(value, f"{location}, {place}"))


def data_subtype(location: str) -> str | None:
    """Return the `data_subtype` in a file's header, such as `val2014`. It may come after the entries."""
    with open_as_utf8(location) as file:
        subtype = next(ijson.items(file, "data_subtype", multiple_values=True), None)
    return subtype if isinstance(subtype, str) else None


def _values(location: str, option: str) -> Iterator[tuple[str, Any]]:
    """Each entry after its place. The file is read only until its layout shows, and then from the start."""
    keys: list[str] = []
    with open_as_utf8(location) as file:
        for prefix, event, value in ijson.parse(file, buf_size=_PEEK_BYTES, multiple_values=True):
            if event == "start_array" and prefix in ("", *_LISTS[option]):
                rows = enumerate(stream_list(location, prefix))
                return ((f"{prefix}[{row}]" if prefix else f"row {row}", entry) for row, entry in rows)
            if event == "map_key" and value in _ENTRY_FIELDS and not prefix:
                lines = read_lines(location, opener=open_unpacked)
                return ((f"line {number}", entry) for number, entry in read_objects(location, lines))
            if event == "map_key" and value in _ENTRY_FIELDS and prefix == keys[-1]:
                return _by_id(location)
            if event == "map_key" and not prefix:
                keys.append(value)
            if event == "end_map" and not prefix:
                break
    raise _unknown_layout(location, option, keys)


def _by_id(location: str) -> Iterator[tuple[str, Any]]:
    for key, entry in stream_object(location):
        yield f"question {key}", {"question_id": key} | entry if isinstance(entry, dict) else entry


def _unknown_layout(location: str, option: str, keys: Sequence[str]) -> DataError:
    (other,) = _LISTS.keys() - {option}
    if not set(_LISTS[other]).isdisjoint(keys):
        return DataError(
            f"{location} is given as {option}, but holds {other.lower()}. "
            f"Give it as {other}, and the file of the {option.lower()} as {option}."
        )
    return DataError(
        f'{location} is given as {option}, but has no list "{_LISTS[option][0]}"'
        f"{f', only the keys {listed(keys)}' if keys else ''}. Check that this is the right file."
    )

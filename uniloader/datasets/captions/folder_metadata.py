"""The metadata files of a Hugging Face image folder."""

import posixpath
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from uniloader.datasets.captions.base import texts_field
from uniloader.io import storage
from uniloader.io.parsing.json_files import field
from uniloader.io.parsing.json_lines import read_objects
from uniloader.io.parsing.tables import TextTable, column_name
from uniloader.utils import paths
from uniloader.utils.errors import DataError

METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")  # in order of preference

_CAPTION_COLUMNS = ("text", "caption", "captions")


def read_metadata(root: str, listings: list[str], text_column: str | None) -> Iterator[dict[str, Any]]:
    """A row for each file that the `listings` below `root` name, with the captions of all its entries."""
    rows: dict[str, dict[str, Any]] = {}
    for listing in listings:
        location = paths.join(root, listing)
        for place, entry in _entries(location):
            where = f"{location}, {place}"
            if not (name := field(entry, "file_name", str, where).replace("\\", "/").removeprefix("./")):
                raise DataError(f'{where}: "file_name" is empty. Fill it, or remove the row.')
            name = paths.join(posixpath.dirname(listing), name)
            row = rows.setdefault(name, {"name": name, "place": f"{listing}, {place}", "captions": []})
            if text_column:
                row["captions"] += texts_field(entry, (text_column, column_name(text_column)), where)
            elif any(entry.get(column) is not None for column in _CAPTION_COLUMNS):
                row["captions"] += texts_field(entry, _CAPTION_COLUMNS, where)
            if isinstance(entry.get("objects"), dict):
                for column, values in _objects(entry["objects"], where).items():
                    row.setdefault(column, []).extend(values)
    yield from rows.values()


def _entries(location: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if location.lower().endswith(".jsonl"):
        return ((f"line {line}", entry) for line, entry in read_objects(location))
    if location.lower().endswith(".parquet"):
        return ((f"row {row}", entry) for row, entry in enumerate(_parquet_rows(location)))
    table = TextTable(location)
    layout = table.find_header(lambda columns: "file_name" in columns)
    if layout is None:
        raise DataError(f"{location}: found no header with the column file_name. Add one.")
    return ((f"line {line}", cells) for line, cells in table.rows(layout))


def _parquet_rows(location: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    with storage.open_binary(location) as file:
        try:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches():
                yield from batch.to_pylist()
        except (pa.ArrowException, OSError, ValueError) as error:
            raise DataError(
                f"{location}: not readable as Parquet ({error}). Copy or write it again."
            ) from error


def _objects(objects: dict[str, Any], where: str) -> dict[str, list[Any]]:
    """Boxes come as x, y, width, height, and categories count from 0, which is our background."""
    boxes = field(objects, "bbox", list, where, [])
    categories = field(objects, ("categories", "category"), list, where, [0] * len(boxes))
    try:
        pairs = [
            ([float(x), float(y), float(x) + float(width), float(y) + float(height)], int(category) + 1)
            for (x, y, width, height), category in zip(boxes, categories, strict=True)
        ]
    except (TypeError, ValueError, OverflowError):
        raise DataError(
            f'{where}: "objects" needs a "bbox" of [x, y, width, height] and a number in "categories" '
            f"for each object, but is {objects!r:.80}. Fix the entry."
        ) from None
    return {"boxes": [box for box, _ in pairs], "labels": [label for _, label in pairs]}

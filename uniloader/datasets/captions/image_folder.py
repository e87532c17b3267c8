"""A folder of images or videos, with Hugging Face's metadata files, with text files, or with nothing."""

import hashlib
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from uniloader.config import DATASETS, DataPath, configurable
from uniloader.datasets.base import IndexedDataset, is_media, media_field, media_path, split_folder
from uniloader.datasets.captions.base import refuse_empty
from uniloader.io import storage
from uniloader.io.index import Index, open_index
from uniloader.io.parsing.json_files import field, read_objects, texts_field
from uniloader.io.parsing.lines import read_lines
from uniloader.io.parsing.tables import TextTable, column_name
from uniloader.structures import Metadata, Record
from uniloader.utils import paths
from uniloader.utils.credentials import redact
from uniloader.utils.errors import DataError, WrongPathError

_SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "place": pa.string(),
        "captions": pa.list_(pa.string()),
        "caption_file": pa.string(),
        "boxes": pa.list_(pa.list_(pa.float32())),
        "labels": pa.list_(pa.int64()),
    }
)
_SPLITS_OF_STAGE = {"train": ("train",), "test": ("validation", "val", "test"), None: ()}
_METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")  # in order of preference

_CAPTION_COLUMNS = ("text", "caption", "captions")


@DATASETS.register(built_in=True)
class ImageFolder(IndexedDataset):
    """One record per image or video below `root`. Its key is its path there. The first that applies:

    1. `metadata.jsonl`, `.csv` or `.parquet` lists the files by `file_name`, with captions and `objects`.
    2. `x.txt` holds the captions of `x.jpg`, one per line.
    3. All files lie in two or more sub-folders, whose names are their class labels and their captions.
    4. The records have no annotations, which is enough for prediction.

    Args:
        split: The sub-folder to read, or `.` for all. Where there is a `train` folder, training reads that by
            default; evaluation reads the first of `validation`, `val` and `test` that is there.
        text_column: The metadata's column of captions, by default `text` or `caption`.
    """

    @configurable
    def __init__(
        self,
        root: DataPath,
        split: str | None = None,
        text_column: str | None = None,
        stage: str | None = None,
    ) -> None:
        self.root = split_folder(root, split, _SPLITS_OF_STAGE[stage])
        # Metadata at the top spares listing what may be millions of files.
        names = [name for name in _METADATA_FILES if storage.exists(paths.join(self.root, name))]
        names = names or storage.list_files(self.root, recursive=True)
        if listings := _one_listing_per_folder(names):
            self.index = open_index(
                "image-folder-1",
                _SCHEMA,
                lambda: _read_metadata(self.root, listings, text_column),
                sources=[paths.join(self.root, name) for name in listings],
                options={"root": self.root, "caption": text_column},
            )
            refuse_empty(self.index, paths.join(self.root, listings[0]))
        else:
            self.index = self._index_of_files(names)

    def record(self, row: dict[str, Any]) -> Record:
        captions = row["captions"]
        if row["caption_file"]:
            captions = [text for _, text in read_lines(paths.join(self.root, row["caption_file"]))]
        return Record(
            key=redact(row["name"]),
            source=redact(paths.join(self.root, row["place"] or row["name"])),
            captions=captions,
            boxes=None if row["boxes"] is None else np.array(row["boxes"], np.float32).reshape(-1, 4),
            labels=None if row["labels"] is None else np.array(row["labels"], np.int64),
            **media_field(media_path(self.root, row["name"])),
        )

    def _index_of_files(self, names: list[str]) -> Index:
        media = [name for name in names if is_media(name)]
        if not media:
            raise WrongPathError(f"there are no images or videos in {self.root}. Check ROOT, and DATA_ROOT.")
        texts = {_caption_file(name) for name in media}.intersection(names)
        folders = sorted({posixpath.basename(posixpath.dirname(name)) for name in media})
        classes = folders if not texts and len(folders) > 1 and "" not in folders else []
        if classes:
            self.metadata = Metadata(class_names=("__background__", *classes))
        listing = hashlib.sha256("\0".join([*media, *sorted(texts)]).encode(errors="surrogateescape"))
        return open_index(
            "image-folder-1",
            _SCHEMA,
            lambda: self._file_rows(media, texts, classes),
            options={"files": listing.hexdigest()},
        )

    def _file_rows(self, media: list[str], texts: set[str], classes: list[str]) -> Iterator[dict[str, Any]]:
        labels = {name: label for label, name in enumerate(classes, 1)}
        for name in media:
            if name != name.encode(errors="replace").decode():
                raise DataError(f"{self.root}: the name {name!r} is not valid UTF-8. Rename the file.")
            if classes:
                folder = name.split("/")[-2]
                yield {"name": name, "captions": [folder.replace("_", " ")], "labels": [labels[folder]]}
            else:
                yield {"name": name, "caption_file": text if (text := _caption_file(name)) in texts else None}


def _caption_file(name: str) -> str:
    return f"{name.rpartition('.')[0]}.txt"


def _one_listing_per_folder(names: list[str]) -> list[str]:
    by_folder: dict[str, str] = {}
    for file in reversed(_METADATA_FILES):  # so that the preferred one comes last
        by_folder |= {posixpath.dirname(n): n for n in names if posixpath.basename(n).lower() == file}
    return sorted(by_folder.values())


def _read_metadata(root: str, listings: list[str], text_column: str | None) -> Iterator[dict[str, Any]]:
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
            raise DataError(f"{location}: not readable as Parquet ({error}). Copy it again.") from error


def _objects(objects: dict[str, Any], where: str) -> dict[str, list[Any]]:
    """The `boxes` and `labels` of an entry's `objects`.

    Boxes come as x, y, width, height, and categories count from 0, which is our background.
    """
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

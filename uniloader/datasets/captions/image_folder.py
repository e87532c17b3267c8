"""A folder of images or videos, with Hugging Face's metadata files, with text files, or with nothing."""

import hashlib
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from uniloader.config import DATASETS, DataPath, configurable
from uniloader.datasets.base import IndexedDataset, media_path, media_root
from uniloader.datasets.captions.base import refuse_empty
from uniloader.datasets.captions.folder_metadata import METADATA_FILES, read_metadata
from uniloader.datasets.media_names import is_media, media_field
from uniloader.io import storage
from uniloader.io.index import Index, open_index
from uniloader.io.parsing.lines import read_lines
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
        root = media_root(root)
        present = (name for name in _SPLITS_OF_STAGE[stage] if storage.is_folder(paths.join(root, name)))
        split = split or next(present, ".")
        self.root = root if split == "." else media_root(paths.join(root, split))
        # Metadata at the top spares listing what may be millions of files.
        names = [name for name in METADATA_FILES if storage.exists(paths.join(self.root, name))]
        names = names or storage.list_files(self.root, recursive=True)
        if listings := _one_listing_per_folder(names):
            self.index = open_index(
                "image-folder-1",
                _SCHEMA,
                lambda: read_metadata(self.root, listings, text_column),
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
    found = (
        name
        for file in reversed(METADATA_FILES)
        for name in names
        if posixpath.basename(name).lower() == file
    )
    return sorted({posixpath.dirname(name): name for name in found}.values())

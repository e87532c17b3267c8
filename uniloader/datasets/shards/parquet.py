"""Parquet tables of images and captions, from img2dataset or Hugging Face."""

import logging
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from uniloader.config import DATASETS, DataPath, DataPaths, configurable
from uniloader.datasets.base import is_media, is_video, media_path, media_root
from uniloader.datasets.shards.base import GroupCell, GroupedDataset, arrow_errors, scan_each
from uniloader.io import storage
from uniloader.io.index import open_index
from uniloader.io.storage.concurrency import RecentValues
from uniloader.io.storage.errors import bad_file
from uniloader.structures import Record
from uniloader.utils.credentials import redact
from uniloader.utils.errors import suggest

logger = logging.getLogger(__name__)

_VIDEO_COLUMNS = ("video", "mp4")
_MEDIA_COLUMNS = ("image", "jpg", "jpeg", "png", "webp", "img", "image_bytes", *_VIDEO_COLUMNS, "file_name")
_TEXT_COLUMNS = ("text", "caption", "txt", "captions")
_KEY_COLUMNS = ("key", "__key__")
_FAILED = ("failed_to_download", "failed_to_resize")
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_FOOTERS_KEPT = 16
_SCHEMA = pa.schema(
    {
        **dict.fromkeys(["file", "group", "position"], pa.int32()),
        **dict.fromkeys(["shard", "row"], pa.int64()),
        "key": pa.string(),
        "captions": pa.list_(pa.string()),
        "path": pa.string(),
        "embedded": pa.bool_(),
        "is_video": pa.bool_(),
    }
)


@DATASETS.register(built_in=True)
class ParquetDataset(GroupedDataset):
    """One record per row of Parquet files, but for those that img2dataset marks as failed.

    Columns that are not given are found by their usual names. A table with no column of images takes each
    key's image from the tar of the same name, if there is one.

    Args:
        files: A path, folder, glob, brace range or list of them.
        image_column: A column of bytes, of Hugging Face's structs of `bytes` and `path`, or of paths.
        text_column: The column of captions.
        key_column: The column of the records' keys.
        image_root: Where relative paths start; by default the table's folder.
    """

    @configurable
    def __init__(
        self,
        files: DataPaths,
        image_column: str | None = None,
        text_column: str | None = None,
        key_column: str | None = None,
        image_root: DataPath | None = None,
    ) -> None:
        super().__init__(files, ".parquet")
        self.image_root = media_root(image_root)
        self._columns = {"IMAGE_COLUMN": image_column, "TEXT_COLUMN": text_column, "KEY_COLUMN": key_column}
        self._footers: RecentValues[Any] = RecentValues(_FOOTERS_KEPT)
        self.index = open_index(
            "parquet-2", _SCHEMA, self._parse, containers=self.files, options=self._columns
        )

    def record(self, row: dict[str, Any]) -> Record:
        file = self.files[row["file"]]
        media: Any = None
        kind = "video" if row["is_video"] or is_video(row["path"]) else "image"
        if row["path"]:
            media = media_path(self.image_root or posixpath.dirname(file), row["path"])
        if row["embedded"]:
            address = (row["file"], row["group"], row["position"])
            media = GroupCell(f"{redact(file)}#{row['row']}", self, address, media)
        return Record(
            key=redact(row["key"] or "") or self.row_key(row["file"], row["row"]),
            source=f"{redact(file)}, row {row['row']}",
            captions=row["captions"],
            **{kind: media},
        )

    def read_group(self, file: int, group: int) -> pa.ChunkedArray:
        with self._open(file) as table:
            column = self._column(table, file, "IMAGE_COLUMN", _MEDIA_COLUMNS)
            return table.read_row_group(group, [column], use_threads=False).column(0)

    @contextmanager
    def _open(self, file: int) -> Iterator[Any]:
        import pyarrow.parquet as pq

        with arrow_errors(self.files[file], "Parquet"), storage.open_binary(self.files[file]) as stream:
            footer = self._footers.get(file, lambda: pq.read_metadata(stream))
            yield pq.ParquetFile(stream, metadata=footer, pre_buffer=False)

    def _column(self, table: Any, file: int, option: str, usual: Sequence[str]) -> str | None:
        names, wanted = table.schema_arrow.names, self._columns[option]
        if wanted is None:
            return next((name for candidate in usual for name in names if name.lower() == candidate), None)
        if wanted not in names:
            raise bad_file(
                self.files[file], f"there is no column {wanted} ({option}). {suggest(wanted, names)}"
            )
        return wanted

    def _parse(self) -> Iterator[pa.RecordBatch]:
        for batches in scan_each(self._scan, self.files):
            yield from batches

    def _scan(self, file: int) -> list[pa.RecordBatch]:
        location, batches, first_row = self.files[file], [], 0
        with self._open(file) as table:
            media = self._column(table, file, "IMAGE_COLUMN", _MEDIA_COLUMNS)
            text = self._column(table, file, "TEXT_COLUMN", _TEXT_COLUMNS)
            key = self._column(table, file, "KEY_COLUMN", _KEY_COLUMNS)
            if media is None and text is None:
                names = ", ".join(table.schema_arrow.names)
                raise bad_file(location, f"set IMAGE_COLUMN and TEXT_COLUMN. The columns are: {names}.")
            embedded, path = _media_layout(table.schema_arrow, media, location)
            in_tar = _tar_images(location) if key and not media else {}
            columns = [name for name in (text, key, path, "status") if name]
            for group in range(table.num_row_groups):
                size = table.metadata.row_group(group).num_rows
                small = table.read_row_group(group, columns, use_threads=False).flatten().to_pydict()
                if text and text not in small:
                    raise bad_file(location, f"the column {text} holds structs, not text. Set TEXT_COLUMN.")
                values = [small.get(name, [None] * size) for name in (text, key, path, "status")]
                rows = [
                    {
                        "file": file,
                        "group": group,
                        "position": position,
                        "row": first_row + position,
                        "shard": file << 32 | group,
                        "key": None if name is None else str(name),
                        "captions": _captions(caption, location, first_row + position),
                        "path": in_tar.get(name, path_name),
                        "embedded": embedded,
                        "is_video": (media or "").lower() in _VIDEO_COLUMNS,
                    }
                    for position, (caption, name, path_name, status) in enumerate(zip(*values, strict=True))
                    if status not in _FAILED
                ]
                batches.append(pa.RecordBatch.from_pylist(rows, schema=_SCHEMA))
                first_row += size
        if failed := first_row - sum(map(len, batches)):
            logger.info("%s: left out %d rows whose download had failed.", redact(location), failed)
        return pa.Table.from_batches(batches, _SCHEMA).combine_chunks().to_batches()


def _media_layout(schema: pa.Schema, column: str | None, location: str) -> tuple[bool, str | None]:
    """Whether the column holds bytes, and the column that holds paths."""
    if column is None:
        return False, None
    kind = schema.field(schema.names.index(column)).type
    parts = [part.name for part in kind] if pa.types.is_struct(kind) else []
    if "bytes" in parts or "path" in parts:
        return "bytes" in parts, f"{column}.path" if "path" in parts else None
    if kind in _BINARY:
        return True, None
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return False, column
    raise bad_file(location, f"the column {column} holds {kind}, not images or paths. Set IMAGE_COLUMN.")


def _tar_images(table: str) -> dict[str, str]:
    """By key, the images in the shard that `table` accompanies, relative to their folder."""
    tar = f"{table.removesuffix('.parquet')}.tar"
    names = storage.list_files(f"{tar}@") if storage.exists(tar) else []
    images = (name for name in names if is_media(name) and name.count(".") == 1)
    return {name.partition(".")[0]: f"{posixpath.basename(tar)}@/{name}" for name in images}


def _captions(value: Any, location: str, row: int) -> list[str]:
    captions = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
    if not all(isinstance(caption, str | bytes) for caption in captions):
        raise bad_file(f"{location}, row {row}", f"{value!r:.60} is not text. Set TEXT_COLUMN.")
    return [caption if isinstance(caption, str) else caption.decode() for caption in captions]

"""Conversations in JSON or JSON lines, as LLaVA, ShareGPT, OpenAI, TRL and LLaMA-Factory write them."""

import functools
import json
import posixpath
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from uniloader.config import DATASETS, DataPath, DataPaths, configurable
from uniloader.datasets.base import IndexedDataset, media_path, media_root
from uniloader.datasets.conversations.other_columns import OtherColumns, bounds_of, with_other_media
from uniloader.datasets.fields.clips import are_cut_among
from uniloader.datasets.fields.conversation import (
    preference_column,
    preference_error,
    read_conversation,
    turns_of,
)
from uniloader.datasets.fields.turns import BOUNDS, first_of
from uniloader.io import storage
from uniloader.io.index import open_index
from uniloader.io.parsing.bad_rows import Allowance, BadRows
from uniloader.io.parsing.json_files import as_object, stream_rows
from uniloader.structures import Record
from uniloader.structures.record import split_media
from uniloader.utils import paths
from uniloader.utils.credentials import redact
from uniloader.utils.errors import ConfigError, DataError
from uniloader.utils.notes import note

_SCHEMA = pa.schema({"key": pa.string(), "file": pa.int32(), "place": pa.string(), "row": pa.string()})
_BATCH_BYTES = 1 << 22


@DATASETS.register(built_in=True)
class Conversations(IndexedDataset):
    """One record per conversation in files of JSON or JSON lines. The form is told from each row.

    A row that cannot be served, such as one whose markers do not match its files, is a bad sample.

    Args:
        annotations: A path, glob, brace range or list of them.
        image_root: Where the relative names of images and videos start; by default each file's folder.
        skip_bad_rows: Leave out and log lines that are no JSON: true for up to 1%, or a number or share.
    """

    _are_cut = False

    @configurable
    def __init__(
        self, annotations: DataPaths, image_root: DataPath | None = None, skip_bad_rows: Allowance = False
    ) -> None:
        listed = annotations if isinstance(annotations, list | tuple) else [annotations]
        self.files = storage.expand([paths.absolute(item) for item in listed])
        if not self.files:
            raise ConfigError("ANNOTATIONS is empty. Name at least one file.")
        self.image_root, self._bad_rows = media_root(image_root), BadRows(skip_bad_rows)
        self.index = open_index(
            "conversations-2", _SCHEMA, self._parse, sources=self.files, options={"skip": skip_bad_rows}
        )
        self._are_cut = are_cut_among(self._clip, len(self))

    def record(self, row: dict[str, Any]) -> Record:
        file = self.files[row["file"]]
        source = f"{redact(file)}, {row['place']}"
        locate = functools.partial(media_path, self.image_root or posixpath.dirname(file.partition("?")[0]))
        entry = as_object(json.loads(row["row"]), source)
        fields = read_conversation(with_other_media(entry), source, locate, bounds_of(entry))
        fields |= dict.fromkeys(BOUNDS) if self._are_cut else {}
        return Record(key=self.index.public_name(row["key"]), source=source, **fields)

    def _clip(self, position: int) -> Record | None:
        """The record's last video, which is its only one if it has bounds."""
        return split_media(record)[-1] if (record := self[position]).videos else None

    def _parse(self) -> Iterator[pa.RecordBatch]:
        """The rows are kept as they are, in batches of a bounded size, as some hold their pictures."""
        seen, repeats = Counter[str](), 0
        rows, size, others = [], 0, OtherColumns()
        for file in range(len(self.files)):
            for name, place, entry in self._entries(file, others):
                key = name
                while key in seen:
                    seen[name] += 1
                    key = f"{name}#{seen[name]}"
                seen[key], repeats = 1, repeats + (key != name)
                rows.append((key, file, place, text := json.dumps(entry, separators=(",", ":"))))
                if (size := size + len(text)) >= _BATCH_BYTES:
                    yield _batch(rows)
                    rows, size = [], 0
        if rows:
            yield _batch(rows)
        self._bad_rows.report(len(seen))
        others.report()
        if repeats:
            example = next(name for name, count in seen.items() if count > 1)
            note(f"{repeats:,} rows repeat the id of another. All are kept, with keys such as {example}#2.")

    def _entries(self, file: int, others: OtherColumns) -> Iterator[tuple[str, str, Any]]:
        """Each row's id or else a name by its position, its place for messages, and the row."""
        location, first, has_turns = self.files[file], None, False
        folder = posixpath.commonprefix(self.files).rpartition("/")[0]
        prefix = location[len(folder) + 1 :].partition("?")[0] if len(self.files) > 1 else ""
        for position, (place, entry) in enumerate(stream_rows(location, self._bad_rows)):
            first = first or (entry, f"{redact(location)}, {place}")
            row = entry if isinstance(entry, dict) else {}
            if column := preference_column(row):
                raise preference_error(column, f"{redact(location)}, {place}")
            others.add(row)
            has_turns = has_turns or turns_of(row) is not None
            name = first_of(row, "id")
            name = int(name) if isinstance(name, float) and name.is_integer() else name
            yield f"{prefix}#{position}" if name in (None, "") else str(name), place, entry
        if first is None:
            raise DataError(f"{redact(location)}: there are no rows. Check the path, or write it again.")
        if not has_turns:
            read_conversation(as_object(*first), first[1], str)  # it says what the row lacks


def _batch(rows: list[tuple[Any, ...]]) -> pa.RecordBatch:
    return pa.record_batch(list(zip(*rows, strict=True)), schema=_SCHEMA)

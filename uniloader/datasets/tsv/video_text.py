"""LAVENDER's and VIOLET's frame TSVs with their `txt_*.json`."""

import itertools
import posixpath
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from uniloader.config import DATASETS, DataPath, DataPaths, configurable
from uniloader.datasets.shards.base import ShardedDataset, shard_files
from uniloader.datasets.tsv.layout import base64_cells
from uniloader.io.index import open_index
from uniloader.io.parsing.json_files import as_texts, field, id_field, read_json
from uniloader.io.parsing.tsv import read_rows
from uniloader.io.storage.errors import bad_file
from uniloader.structures import Record
from uniloader.utils import paths
from uniloader.utils.credentials import redact
from uniloader.utils.errors import ConfigError, suggest

_TEXTS = pa.list_(pa.string())
_SCHEMA = pa.schema(
    {
        **dict.fromkeys(["key", "question", "answer_text", "fault"], pa.string()),
        **dict.fromkeys(["shard", "row", "answer"], pa.int64()),
        **dict.fromkeys(["offsets", "lengths"], pa.list_(pa.int64())),
        **dict.fromkeys(["captions", "sentences", "choices"], _TEXTS),
    }
)


@DATASETS.register(built_in=True)
class TsvVideoText(ShardedDataset):
    """Videos as rows of base64 frames in TSV files, with the texts of one split of a `txt_*.json`.

    A split that is a list gives one record per item: a caption, a question, or a paragraph, whose parts are
    in `extra["sentences"]`. One that maps ids to captions gives one record per row, with its first caption.

    Args:
        files: A path, folder, glob, brace range or list of them.
        annotations: The JSON file. Without it, each row is a record with no text.
        split: By default `train` in training, and `val` in evaluation.
        first_frame_column: Where the images start; by default 1 if that column holds one, and else 2.
    """

    @configurable
    def __init__(
        self,
        files: DataPaths,
        annotations: DataPath | None = None,
        split: str | None = None,
        first_frame_column: int | None = None,
        stage: str = "train",
    ) -> None:
        if first_frame_column is not None and first_frame_column < 1:
            raise ConfigError("FIRST_FRAME_COLUMN must be 1 or more, as column 0 is the id.")
        self.files = shard_files(files, ".tsv")
        self.annotations = paths.absolute(annotations) if annotations else ""
        self.split = split or ("train" if stage == "train" else "val")
        self.first_frame_column = first_frame_column
        self.index = open_index(
            "tsv-video-text-1",
            _SCHEMA,
            self._parse,
            sources=[self.annotations] if annotations else [],
            containers=self.files,
            options={"split": self.split if annotations else None, "first": first_frame_column},
        )

    def record(self, row: dict[str, Any]) -> Record:
        if row["fault"]:
            raise bad_file(f"{self.annotations}, {self.split}", row["fault"])
        tsv = self.files[row["shard"]]
        frames = base64_cells(tsv, row)
        return Record(
            key=row["key"],
            source=f"{redact(tsv)}, row {row['row']}",
            media_id=frames[0].location,
            video=frames,
            captions=row["captions"],
            question=row["question"],
            choices=row["choices"] or None,
            answer=row["answer"],
            extra={name: row[name] for name in ("sentences", "answer_text") if row[name] is not None},
        )

    def _parse(self) -> Iterator[dict[str, Any]]:
        if not self.annotations:
            return self._videos()
        document = read_json(self.annotations)
        if isinstance(document, dict) and self.split not in document:
            raise bad_file(
                self.annotations, f"there is no split {self.split}. {suggest(self.split, document)}"
            )
        texts = field(document, self.split, (list, dict), self.annotations)
        return self._per_item(texts) if isinstance(texts, list) else self._per_video(texts)

    def _videos(self) -> Iterator[dict[str, Any]]:
        for shard, tsv in enumerate(self.files):
            for number, row in enumerate(read_rows(tsv)):
                cells = row.image_cells(self.first_frame_column)
                yield {"key": row.key, "shard": shard, "row": number, **cells}

    def _per_video(self, captions: dict[str, Any]) -> Iterator[dict[str, Any]]:
        where = f"{self.annotations}, {self.split}"
        for video in self._videos():
            texts = field(captions, (video["key"], _stem(video["key"])), (list, str), where, None)
            if texts:
                yield {**video, "captions": [texts] if isinstance(texts, str) else as_texts(texts[:1], where)}
            else:
                yield {**video, "fault": f"there is no caption for the video {video['key']}. Check SPLIT."}

    def _per_item(self, items: list[Any]) -> Iterator[dict[str, Any]]:
        videos = {video["key"]: video for video in self._videos()}
        videos = {**{_stem(key): video for key, video in videos.items()}, **videos}
        repeats: dict[str, int] = {}
        for number, item in enumerate(items):
            where = f"{self.annotations}, {self.split}[{number}]"
            name = id_field(item, "video", where)
            repeat = repeats[name] = repeats.get(name, -1) + 1
            fault = f"item {number} names the video {name}, which no TSV in FILES has."
            video = videos.get(name, {"shard": 0, "fault": fault})
            key = f"{name}#{repeat}" if repeat else name
            yield {**video, **_item_text(item, where), "key": key}


def _stem(key: str) -> str:
    return posixpath.splitext(posixpath.basename(key.replace("\\", "/")))[0]


def _item_text(item: dict[str, Any], where: str) -> dict[str, Any]:
    options = itertools.takewhile(item.__contains__, (f"option_{i}" for i in itertools.count()))
    text = {
        "question": field(item, "question", str, where, None),
        "choices": [field(item, option, str, where) for option in options],
        "answer": field(item, "answer", int, where, None),
        "answer_text": field(item, "answer_text", str, where, None),
    }
    caption = field(item, "caption", (str, list), where, None)
    if isinstance(caption, list):
        return {**text, "sentences": as_texts(caption, where), "captions": [" ".join(caption)]}
    return {**text, "captions": [] if caption is None else [caption]}

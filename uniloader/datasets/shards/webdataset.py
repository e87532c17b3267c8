"""WebDataset tar shards, as img2dataset writes them."""

import itertools
import json
import re
from collections import Counter
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa

from uniloader.config import DATASETS, DataPaths, configurable
from uniloader.datasets.base import IMAGES, VIDEOS
from uniloader.datasets.shards.base import ShardedDataset, scan_each, shard_files
from uniloader.io import storage
from uniloader.io.images.media import ByteRange
from uniloader.io.index import open_index
from uniloader.io.storage.errors import bad_file
from uniloader.io.storage.tar_format import TarMember, tar_members
from uniloader.structures import Record
from uniloader.utils.credentials import redact

MAX_TEXT_BYTES = 1 << 24

_TEXTS = ("txt", "text", "caption")
_JSON_TEXTS = ("caption", "captions", "text", "txt")
_MEMBER = re.compile(r"(?!__[^/]*__(?:/|$))((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_SCHEMA = pa.schema(
    {
        "shard": pa.int32(),
        "key": pa.string(),
        "field": pa.string(),
        "offset": pa.int64(),
        "length": pa.int64(),
        "captions": pa.list_(pa.string()),
        "fault": pa.string(),
    }
)


@DATASETS.register(built_in=True)
class WebDataset(ShardedDataset):
    """One record per group of tar members that share a key, read at random through an index of offsets.

    Args:
        files: A path, folder, glob, brace range or list of them.
        media_field: The extension of the image or video, such as `seg.png`. By default a video is preferred
            to an image.
        text_field: The caption's extension, or a name in the `json` member. By default it is `txt`, and else
            the JSON's `caption`.
    """

    @configurable
    def __init__(
        self, files: DataPaths, media_field: str | None = None, text_field: str | None = None
    ) -> None:
        self.files = shard_files(files, ".tar")
        self._media_fields = (media_field.lower(),) if media_field else (*VIDEOS, *IMAGES)
        self._text_fields = (text_field.lower(),) if text_field else _TEXTS
        self._json_names = (text_field,) if text_field else _JSON_TEXTS
        parse = partial(scan_each, self._scan, self.files)
        options = {"media": media_field, "text": text_field}
        self.index = open_index("webdataset-2", _SCHEMA, parse, containers=self.files, options=options)

    def record(self, row: dict[str, Any]) -> Record:
        file = self.files[row["shard"]]
        stem = f"{redact(file)}@/{row['key']}"
        if row["fault"]:
            raise bad_file(stem, row["fault"])
        media: dict[str, Any] = {}
        if field := row["field"]:
            kind = "video" if field.rpartition(".")[2].lower() in VIDEOS else "image"
            media[kind] = ByteRange(f"{stem}.{field}", file, row["offset"], row["length"])
        return Record(key=row["key"], source=stem, captions=row["captions"], **media)

    def _scan(self, shard: int) -> pa.RecordBatch:
        location, rows = self.files[shard], []
        with storage.open_binary(location) as file:
            named = ((m, match) for m in tar_members(file, location) if (match := _MEMBER.fullmatch(m.name)))
            for key, group in itertools.groupby(named, key=lambda pair: pair[1][1]):
                members: dict[str, TarMember] = {}
                texts: dict[str, bytes] = {}
                for member, match in group:
                    if members.setdefault(field := match[2].lower(), member) is not member:
                        raise bad_file(location, f"the sample {key} has two {field} members. Remove one.")
                    if field == "json" or field in self._text_fields:
                        texts[field] = _read_text(file, member, location)
                rows.append({"shard": shard, "key": key, **self._media(key, members), **self._text(texts)})
        _flag_incomplete(rows, location)
        return pa.RecordBatch.from_pylist(rows, schema=_SCHEMA)

    def _media(self, key: str, members: dict[str, TarMember]) -> dict[str, Any]:
        fields = [field for field in self._media_fields if field in members]
        fields = fields or [field for field in members if field.rpartition(".")[2] in self._media_fields]
        if not fields:
            return {}
        member = members[fields[0]]
        return {"field": member.name[len(key) + 1 :], "offset": member.offset, "length": member.size}

    def _text(self, texts: dict[str, bytes]) -> dict[str, Any]:
        try:
            for field in self._text_fields:
                if field in texts and field != "json":
                    return {"captions": [texts[field].decode("utf-8-sig").strip()]}
            document = json.loads(texts["json"]) if "json" in texts else None
            for name in self._json_names if isinstance(document, dict) else ():
                if (value := document.get(name)) is not None:  # type: ignore[union-attr]
                    captions = value if isinstance(value, list) else [value]
                    if not all(isinstance(caption, str) for caption in captions):
                        return {"fault": f'"{name}" in its JSON is not text. Set TEXT_FIELD to one that is.'}
                    return {"captions": [caption.encode() for caption in captions]}
        except (ValueError, RecursionError) as error:
            return {"fault": f"its text or JSON is unreadable ({error}). Write it again as UTF-8."}
        return {}


def _read_text(file: BinaryIO, member: TarMember, location: str) -> bytes:
    if member.size > MAX_TEXT_BYTES:
        problem = f"the text is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Shorten it."
        raise bad_file(f"{location}@/{member.name}", problem)
    file.seek(member.offset)
    return file.read(member.size)


def _flag_incomplete(rows: list[dict[str, Any]], location: str) -> None:
    if repeated := [key for key, count in Counter(row["key"] for row in rows).items() if count > 1]:
        key = repeated[0]
        raise bad_file(location, f"the members of {key} are not adjacent. Pack it with `tar --sort=name`.")
    if any("field" in row for row in rows):
        for row in rows:
            if "field" not in row:
                row["fault"] = "this sample has no image, unlike others in its shard. Remove it."

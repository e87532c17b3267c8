"""CC3M, CC12M, YFCC and any other file with one image and its caption on each line."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from uniloader.config import DATASETS, DataPath, configurable
from uniloader.datasets.captions.base import CaptionDataset, caption_batch
from uniloader.io.parsing.json_files import Line, field, line_blocks, parse_columns, read_objects, texts_field

_NAME_FIELDS = ("image", "video", "file_name", "image_path", "url")
_CAPTION_FIELDS = ("caption", "text")
_PLACEHOLDER_CAPTION = "image"


@DATASETS.register(built_in=True)
class JsonLinesCaptions(CaptionDataset):
    """One record per line of `{image, caption}`. Its key is its position, not counting blank lines.

    A caption that is a list holds the words of one text.

    Args:
        random_caption: Use `title` and `description` as alternatives, in place of `caption`. An empty one is
            left out, and where both are, the caption is the word "image".
    """

    kind = "json-lines-captions-1"

    @configurable
    def __init__(
        self,
        annotations: DataPath,
        image_root: DataPath | None = None,
        random_caption: bool = False,
        replace: dict[str, str] | None = None,
        add_full_stop: bool = False,
    ) -> None:
        self.random_caption = random_caption
        self.parse_options = {"random_caption": random_caption}
        super().__init__(annotations, image_root, replace, add_full_stop)

    def parse(self) -> Iterator[pa.RecordBatch]:
        count = 0
        for lines in line_blocks(self.annotations):
            names, captions = self._usual_columns(lines) or self._columns_line_by_line(lines)
            keys, numbers = np.arange(count, count + len(lines)), [number for number, _ in lines]
            yield caption_batch(key=pa.array(keys), name=names, captions=captions, line=pa.array(numbers))
            count += len(lines)

    def _usual_columns(self, lines: list[Line]) -> tuple[pa.Array, pa.Array] | None:
        if self.random_caption:
            return None
        for kind in (pa.string(), pa.list_(pa.string())):
            if columns := parse_columns(lines, pa.schema({"image": pa.string(), "caption": kind})):
                names, texts = columns
                texts = texts if kind == pa.string() else pc.binary_join(texts, " ")
                offsets = np.arange(len(lines) + 1, dtype=np.int32)
                return None if texts.null_count else (names, pa.ListArray.from_arrays(offsets, texts))
        return None

    def _columns_line_by_line(self, lines: list[Line]) -> tuple[pa.Array, pa.Array]:
        names, captions = [], []
        for number, entry in read_objects(self.annotations, lines):
            where = f"{self.annotations}, line {number}"
            names.append(field(entry, _NAME_FIELDS, str, where))
            captions.append(self._captions(entry, where))
        return pa.array(names), pa.array(captions)

    def _captions(self, entry: dict[str, Any], where: str) -> list[str]:
        if not self.random_caption:
            return [" ".join(texts_field(entry, _CAPTION_FIELDS, where))]
        texts = [" ".join(texts_field(entry, name, where, default="")) for name in ("title", "description")]
        return [text for text in texts if text.strip()] or [_PLACEHOLDER_CAPTION]

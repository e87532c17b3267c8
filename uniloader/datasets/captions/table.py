"""Delimited text with one caption per row."""

import itertools
import logging
import re
from collections.abc import Iterator

import pyarrow as pa

from uniloader.config import DATASETS, DataPath, configurable
from uniloader.datasets.base import is_media
from uniloader.datasets.captions.base import CaptionDataset, caption_batch
from uniloader.io.parsing.tables import Layout, TextTable, column_name
from uniloader.io.storage.index_cache import table_of
from uniloader.utils import paths
from uniloader.utils.credentials import redact
from uniloader.utils.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

Row = tuple[int, str, str]  # line, file name, caption

# Both in order of preference. WebVid calls its captions "name".
_CAPTION_COLUMNS = ("caption", "captions", "text", "sentence", "title", "comment", "description", "name")
_TEMPLATES = (
    *("{image}", "{file_name}", "{filename}", "{filepath}", "{file_path}", "{image_path}", "{img_path}"),
    *("{image_name}", "{img}", "{path}", "{file}", "{video}", "{video_path}"),
    *("{page_dir}/{videoid}.mp4", "{videoid}.mp4", "{video_id}.mp4", "{url}", "{image_url}", "{name}"),
)
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_NUMBERED_CAPTION = re.compile(r"([^\t#]+\.\w+)#\d+(?:[\t ](.*))?")
_ROW_SCHEMA = pa.schema({"line": pa.int64(), "name": pa.large_string(), "caption": pa.large_string()})
_ROWS_PER_BATCH = 16384


@DATASETS.register(built_in=True)
class TableCaptions(CaptionDataset):
    """A CSV or TSV file, or Flickr's `name.jpg#0` lines. Rows that name one file form one record.

    That name is its key. The separator, the encoding, the header and the usual column names are detected.

    Args:
        image_column: The column of file names.
        path_template: In its place, a name made from columns, such as `{page_dir}/{videoid}.mp4`.
        text_column: The column of captions.
        encoding: A Python codec, such as `gbk` or `cp1251`. By default UTF-8, Windows-1252, and UTF-16 or
            UTF-32 with a byte order mark are detected.
    """

    kind = "table-captions-1"

    @configurable
    def __init__(
        self,
        annotations: DataPath,
        image_root: DataPath | None = None,
        image_column: str | None = None,
        path_template: str | None = None,
        text_column: str | None = None,
        replace: dict[str, str] | None = None,
        add_full_stop: bool = False,
        encoding: str | None = None,
    ) -> None:
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, ValueError):
            raise ConfigError(f"ENCODING {encoding!r} is unknown. Name a codec, such as gbk.") from None
        if image_column and path_template:
            raise ConfigError("IMAGE_COLUMN and PATH_TEMPLATE both say how files are named. Keep one.")
        if path_template and not _PLACEHOLDER.search(path_template):
            raise ConfigError(f'PATH_TEMPLATE {path_template!r} names no column. Write it like "{{id}}.jpg".')
        template = f"{{{image_column}}}" if image_column else path_template
        self._template = template and _PLACEHOLDER.sub(lambda name: f"{{{column_name(name[1])}}}", template)
        self._text_column = text_column and column_name(text_column)
        self._encoding = encoding
        self.parse_options = {"template": self._template, "caption": self._text_column, "encoding": encoding}
        super().__init__(annotations, image_root, replace, add_full_stop)

    def parse(self) -> Iterator[pa.RecordBatch]:
        table = TextTable(
            self.annotations, self._encoding, ", or set ENCODING, such as to gbk, cp1251 or cp1252"
        )
        # Grouped in Arrow, as the rows of one image may lie anywhere among millions.
        groups = table_of(self._rows(table), _ROW_SCHEMA).group_by("name", use_threads=False)
        records = groups.aggregate([("line", "min"), ("caption", "list")]).sort_by("line_min")
        for start in range(0, len(records), _ROWS_PER_BATCH):
            batch = records.take(list(range(start, min(start + _ROWS_PER_BATCH, len(records)))))
            names, lines, captions = (batch[c].combine_chunks() for c in ("name", "line_min", "caption_list"))
            yield caption_batch(key=names, name=names, line=lines, captions=captions)

    def _rows(self, table: TextTable) -> Iterator[Row]:
        if (layout := table.find_header(self._choose)) and (choice := self._choose(layout.columns)):
            return _column_rows(table, layout, *choice)
        if table.head and not self._template and not self._text_column:
            if _NUMBERED_CAPTION.fullmatch(table.head[0][1].strip()):
                return _numbered_rows(table)
            if layout := _headless_layout(table):
                return _column_rows(table, layout, "{image}", "caption")
        raise DataError(
            f"{self.annotations}: found no header with the columns {self._template or '{image}'} and "
            f"{{{self._text_column or 'caption'}}}. "
            f"The file starts {[line for _, line in table.head[:2]]!r:.200}. "
            "Set TEXT_COLUMN, and IMAGE_COLUMN or PATH_TEMPLATE, to the names in its header."
        )

    def _choose(self, columns: list[str]) -> tuple[str, str] | None:
        """The path template and the caption column that a header with these columns calls for."""
        templates = [self._template] if self._template else _TEMPLATES
        captions = [self._text_column] if self._text_column else _CAPTION_COLUMNS
        for template, caption in itertools.product(templates, captions):
            needed = _PLACEHOLDER.findall(template)
            if {caption, *needed} <= set(columns) and (caption not in needed or self._text_column):
                return template, caption
        return None


def _column_rows(table: TextTable, layout: Layout, template: str, caption: str) -> Iterator[Row]:
    pieces = _PLACEHOLDER.split(template)  # text and column names, in turn
    for column in (caption, *pieces[1::2]):
        if layout.columns.count(column) > 1:
            raise DataError(
                f"{table.location}, line {layout.header_line}: two columns are called {column}. Rename one."
            )
    blanks = 0
    for line, cells in table.rows(layout):
        blanks += not cells[caption]
        if empty := [column for column in pieces[1::2] if not cells[column]]:
            raise DataError(
                f"{table.location}, line {line}: the {empty[0]} cell is empty. Fill it, or remove the row."
            )
        name = "".join(cells[piece] if i % 2 else piece for i, piece in enumerate(pieces))
        yield line, name.replace("\\", "/").removeprefix("./"), cells[caption]
    if blanks:
        logger.warning("%s: the %s cell is empty in %d rows.", redact(table.location), caption, blanks)


def _numbered_rows(table: TextTable) -> Iterator[Row]:
    for line, text in enumerate(map(str.strip, table.lines()), 1):
        if match := _NUMBERED_CAPTION.fullmatch(text):
            yield line, match[1].replace("\\", "/"), (match[2] or "").strip()
        elif text:
            raise DataError(
                f"{table.location}, line {line}: expected name.jpg#0, a tab and a caption, "
                f"but got {text!r:.60}. Fix the line."
            )


def _headless_layout(table: TextTable) -> Layout | None:
    """The layout of a table without a header: two columns in either order, if the first line names a file."""
    for line, separator, cells in table.splits():
        names_a_file = [is_media(cell) or paths.is_url(cell) for cell in cells]
        if line == table.head[0][0] and names_a_file in ([True, False], [False, True]):
            return Layout(separator, ["image" if is_name else "caption" for is_name in names_a_file], 0)
    return None

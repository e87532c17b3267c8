"""Delimited text as people and spreadsheets save it. Every cell is read as text."""

import csv
import itertools
import logging
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from charset_normalizer import from_bytes

from uniloader.io.parsing.lines import EncodingError, raw_lines
from uniloader.utils.credentials import redact
from uniloader.utils.errors import DataError

logger = logging.getLogger(__name__)

_SEPARATORS = "\t,;|"
_HEAD_LINES = 50
_SAMPLED_LINES = 100
# Odd but real Western text, such as a "¿" in mid-word, scores up to 1. Cyrillic and Chinese score more.
_MAX_CHAOS = 1.05


class Layout(NamedTuple):
    """How a table is written. Its rows follow line `header_line`, which is 0 where it has no header."""

    separator: str
    columns: list[str]
    header_line: int


def column_name(text: str) -> str:
    """The form in which names are compared: ` File Name` and `file_name` are one column."""
    return re.sub(r"[\s_-]+", "_", text.strip().lower())


class TextTable:
    """A text file whose cells are separated by tabs, commas, semicolons or bars.

    Args:
        encoding: The name of a Python codec. By default it is detected. A byte order mark overrules both.
        advice: Another fix than saving the file again, for the message when detection fails.
    """

    def __init__(self, location: str, encoding: str | None = None, advice: str = "") -> None:
        self.location = location
        self._encoding = encoding or _detect_encoding(location, advice)
        head = enumerate(itertools.islice(self.lines(), _HEAD_LINES), 1)
        self.head = [(number, line.strip("\n")) for number, line in head if line.strip()]

    def lines(self) -> Iterator[str]:
        """Every line of the file, decoded."""
        return raw_lines(self.location, self._encoding)

    def splits(self) -> Iterator[tuple[int, str, list[str]]]:
        """Each of the first lines, cut by each separator in turn: its number, the separator, the cells."""
        for (number, line), separator in itertools.product(self.head, _SEPARATORS):
            start = line[: csv.field_size_limit()]
            cells = next(csv.reader([start], delimiter=separator, skipinitialspace=True))
            yield number, separator, [cell.strip() for cell in cells]

    def find_header(self, suits: Callable[[list[str]], object]) -> Layout | None:
        """The first line whose column names suit the caller. Titles and notes may stand above it."""
        for number, separator, cells in self.splits():
            if suits(columns := [column_name(cell) for cell in cells]):
                return Layout(separator, columns, number)
        return None

    def rows(self, layout: Layout) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row's first line number and trimmed cells. Empty rows and repeated headers are skipped."""
        width = len(layout.columns)
        quoted = layout.separator != "\t" or self._quotes_pair_up(layout)
        for number, cells in self._cells(layout, quoted):
            cells = [cell.strip() for cell in cells]
            if not any(cells) or _repeats_header(cells, layout):
                continue
            if any(cells[width:]) or any(layout.columns[len(cells) :]):
                raise DataError(
                    f"{self.location}, line {number}: the row has {len(cells)} cells, and the table {width} "
                    f'columns. Add what is missing, or put "quotes" around a text with {layout.separator!r}.'
                )
            yield number, dict(zip(layout.columns, cells, strict=False))

    def _cells(self, layout: Layout, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        lines = itertools.islice(self.lines(), layout.header_line, None)
        reader = csv.reader(
            (line.rstrip(" \n") + "\n" for line in lines),
            delimiter=layout.separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        number = layout.header_line + 1
        try:
            for cells in reader:
                yield number, cells
                number = layout.header_line + reader.line_num + 1
        except csv.Error as error:
            raise _QuotingError(
                f"{self.location}, line {number}: a quote is out of place, or a cell is longer than "
                f"{csv.field_size_limit():,} characters ({error}). "
                'Quote the whole cell, and write " in it as "".'
            ) from None

    def _quotes_pair_up(self, layout: Layout) -> bool:
        """Whether a tab-separated file follows CSV's quoting, as pandas' do and most scripts' do not."""
        try:
            rows = self._cells(layout, quoted=True)
            return not any("\n" in cell and "\t" in cell for _, cells in rows for cell in cells)
        except _QuotingError:
            logger.warning(
                "%s: its quotes do not follow CSV rules, so they stay in the text.", redact(self.location)
            )
            return False


class _QuotingError(DataError):
    """The quotes in a file do not follow CSV rules."""


def _repeats_header(cells: list[str], layout: Layout) -> bool:
    return layout.header_line > 0 and all(
        column_name(cell) == column for cell, column in zip(cells, layout.columns, strict=False)
    )


def _detect_encoding(location: str, advice: str) -> str:
    """UTF-8, or what a byte order mark says, or else Windows-1252 if the text makes sense in that."""
    # A strict decode settles Unicode. Judged by its looks, UTF-8 that is rich in symbols or has one damaged
    # line would pass for Windows-1252.
    try:
        next((line for line in raw_lines(location) if not line.isascii()), None)
        return "utf-8"
    except EncodingError:
        lines = itertools.dropwhile(str.isascii, raw_lines(location, "latin-1"))
    sample = "".join(itertools.islice(lines, _SAMPLED_LINES)).encode("latin-1")
    # With a threshold, the library would give up at the first odd words.
    match = from_bytes(sample, cp_isolation=["cp1252"], threshold=math.inf, preemptive_behaviour=False).best()
    if match is None or match.chaos > _MAX_CHAOS:
        raise EncodingError(
            f"{location}: the text is neither UTF-8 nor Windows-1252. Save it as UTF-8{advice}."
        )
    logger.warning("%s is not UTF-8, and is read as Windows-1252.", redact(location))
    return match.encoding

"""Delimited text as people and spreadsheets save it. Every cell is read as text."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from charset_normalizer import from_bytes

from uniloader.io.parsing.bad_rows import BadRows
from uniloader.io.parsing.lines import EncodingError, raw_lines
from uniloader.utils.errors import ConfigError, DataError
from uniloader.utils.notes import note

_SEPARATORS = "\t,;|"
_HEAD_LINES, _HEAD_LENGTH = 50, 1 << 18
_MAX_LINES_REREAD = 1 << 20
_SAMPLED_LINES, _SAMPLED_LENGTH = 100, 2000
# Other scripts come in runs of bytes beyond ASCII, and Western text hardly does but for quotes and dashes.
_RUN = re.compile(r"[\x80-\x84\x86-\x90\x98-\x9f\xa1-\xff]{3,}|[\x81\x8d\x8f\x90\x9d]")
_WORD = re.compile(r"[A-Za-z]{0,20}[^\0-\x7f]+[A-Za-z]{0,20}")


class Layout(NamedTuple):
    """How a table is written. Its rows follow line `header_line`, which is 0 where it has no header."""

    separator: str
    columns: list[str]
    header_line: int


def column_name(text: str) -> str:
    """The form in which names are compared: ` File Name` and `file_name` are one column."""
    return re.sub(r"[\s_-]+", "_", text.strip().lower())


def check_encoding(encoding: str | None) -> None:
    """Raise a `ConfigError` if the option `ENCODING` names no codec for text."""
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise ConfigError(f"ENCODING {encoding!r} is unknown. Name a codec, such as gbk.") from None


class TextTable:
    """A text file whose cells are separated by tabs, commas, semicolons or bars.

    Args:
        encoding: The name of a Python codec. By default it is detected. A byte order mark overrules both.
        advice: Another fix than saving the file again, for the message when detection fails.
        bad_rows: Takes the rows that cannot be read. Without it, the first is a `DataError`.
    """

    def __init__(
        self, location: str, encoding: str | None = None, advice: str = "", bad_rows: BadRows | None = None
    ) -> None:
        self.location, self._advice, self._bad_rows = location, advice, bad_rows
        self._encoding = encoding or _detect_encoding(location, advice)
        self.head: list[tuple[int, str]] = []
        for number, line in enumerate(itertools.islice(self.lines(), _HEAD_LINES), 1):
            if line.strip():
                self.head.append((number, line[: csv.field_size_limit()].strip("\n")))
            if sum(len(text) for _, text in self.head) > _HEAD_LENGTH:
                break

    def lines(self) -> Iterator[str]:
        """Every line of the file, decoded."""
        return raw_lines(self.location, self._encoding, self._advice, self._bad_rows)

    def splits(self) -> Iterator[tuple[int, str, list[str]]]:
        """Each of the first lines, cut by each separator in turn: its number, the separator, the cells."""
        for (number, line), separator in itertools.product(self.head, _SEPARATORS):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            yield number, separator, [cell.strip() for cell in cells]

    def find_header(self, suits: Callable[[list[str]], object]) -> Layout | None:
        """The first line whose column names suit the caller. Titles and notes may stand above it."""
        for number, separator, cells in self.splits():
            if suits(columns := [column_name(cell) for cell in cells]):
                return Layout(separator, columns, number)
        return None

    def possible_headers(self) -> Iterator[tuple[Layout, dict[str, str]]]:
        """Each way to take one of the first lines as the header, with the cells of the row below it."""
        above: dict[str, Layout] = {}
        for number, separator, cells in self.splits():
            if any(cells):
                if layout := above.get(separator):
                    yield (
                        layout,
                        dict.fromkeys(layout.columns, "") | dict(zip(layout.columns, cells, strict=False)),
                    )
                above[separator] = Layout(separator, [column_name(cell) for cell in cells], number)

    def rows(self, layout: Layout) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row's first line number and trimmed cells. Empty rows and repeated headers are skipped."""
        width = len(layout.columns)
        if above := [number for number, _ in self.head if number < layout.header_line]:
            note(
                f"takes line {layout.header_line} as the header, and leaves out {len(above)} lines above it."
            )
        quoted = layout.separator != "\t" or self._quotes_pair_up(layout)
        for number, cells in self._cells(layout, quoted):
            if isinstance(cells, csv.Error):
                self._refuse(
                    number,
                    f"a quote is out of place, or a cell is longer than {csv.field_size_limit():,} "
                    f'characters ({cells}). Quote the whole cell, and write " in it as "".',
                )
                continue
            cells = [cell.strip() for cell in cells]
            if not any(cells) or _repeats_header(cells, layout):
                continue
            if any(cells[width:]) or any(layout.columns[len(cells) :]):
                self._refuse(
                    number,
                    f"the row has {len(cells)} cells, and the table {width} columns. Add what is missing, "
                    f'or put "quotes" around a text with {layout.separator!r}.',
                )
                continue
            yield number, dict(zip(layout.columns, cells, strict=False))

    def _refuse(self, line: int, problem: str) -> None:
        error = DataError(f"{self.location}, line {line}: {problem}")
        if self._bad_rows is None:
            raise error
        self._bad_rows.add(self.location, line, error)

    def _cells(self, layout: Layout, quoted: bool) -> Iterator[tuple[int, list[str] | csv.Error]]:
        """Each row's first line number, with its cells or what is wrong with its quotes."""
        lines = itertools.islice(self.lines(), layout.header_line, None)
        taken: list[str] = []
        again: collections.deque[str] = collections.deque()

        def next_line() -> str:
            taken.append(line := again.popleft() if again else next(lines, ""))
            return line and line.rstrip(" \n") + "\n"

        number, reread = layout.header_line + 1, 0
        while True:
            reader = csv.reader(
                iter(next_line, ""),
                delimiter=layout.separator,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
                skipinitialspace=True,
                strict=True,
            )
            try:
                for cells in reader:
                    yield number, cells
                    number += len(taken)
                    taken.clear()
                return
            except csv.Error as error:
                yield number, error
            # An open quote swallows the sound rows below it, so those are read again.
            if (reread := reread + len(taken) - 1) > _MAX_LINES_REREAD:
                raise DataError(f"{self.location}, line {number}: too many quotes are left open. Close them.")
            again.extendleft(reversed(taken[1:]))
            taken.clear()
            number += 1

    def _quotes_pair_up(self, layout: Layout) -> bool:
        """Whether a tab-separated file follows CSV's quoting, as pandas' do and most scripts' do not."""
        longest = csv.field_size_limit()
        if not any('"' in line or len(line) > longest for line in self.lines()):
            return True
        for _, cells in self._cells(layout, quoted=True):
            if isinstance(cells, csv.Error) or any("\n" in cell and "\t" in cell for cell in cells):
                note(f"{self.location}: its quotes do not follow CSV rules, so they stay in the text.", True)
                return False
        return True


def _repeats_header(cells: list[str], layout: Layout) -> bool:
    # This runs for every row, which the ends of its first cell mostly settle.
    first, name = cells[0], layout.columns[0]
    if first[:1].lower() not in (name[:1], "-") or first.lower()[-1:] not in (name[-1:], "-"):
        return False
    return all(column_name(cell) == column for cell, column in zip(cells, layout.columns, strict=False))


def _detect_encoding(location: str, advice: str) -> str:
    """UTF-8, or what a byte order mark says, or else Windows-1252 if the text makes sense in that."""
    # A strict decode settles Unicode. Judged by its looks, UTF-8 that is rich in symbols or has one damaged
    # line would pass for Windows-1252.
    try:
        next((line for line in raw_lines(location) if not line.isascii()), None)
        return "utf-8"
    except EncodingError:
        lines = itertools.filterfalse(str.isascii, raw_lines(location, "latin-1"))
    words = [
        word
        for line in itertools.islice(lines, _SAMPLED_LINES)
        for word in _WORD.findall(line)[:_SAMPLED_LENGTH]
    ]
    runs = [run for word in words for run in _RUN.findall(word)]
    # Whole lines of a short table are mostly ASCII, and would pass. So the runs alone are judged, repeated
    # to a length that the library can score, unless they are rare.
    sample = " ".join(runs * 16)[:_SAMPLED_LENGTH] if 5 * len(runs) > len(words) else ""
    example = max(words, key=len, default="").encode("latin-1").decode("cp1252", "replace")[:30]
    if not from_bytes(sample.encode("latin-1"), cp_isolation=["cp1252"], enable_fallback=False):
        raise EncodingError(
            f"{location}: the text is neither UTF-8 nor Windows-1252, in which it would have words such as "
            f"{example!r}. Save it as UTF-8{advice}."
        )
    note(
        f"{location} is not UTF-8, and is read as Windows-1252, with words such as {example!r}. "
        f"If that is wrong, save it as UTF-8{advice}.",
        warn=True,
    )
    return "cp1252"

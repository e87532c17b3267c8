"""Rows of text in aligned columns, for a terminal or a log."""

from collections.abc import Sequence

from uniloader.utils.errors import printable


def text_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """`alignments` has a `<` or a `>` for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)

"""Tables of plain text, for terminals, logs and pipes."""

from collections.abc import Iterable, Sequence

from rich.box import Box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from uniloader.utils.errors import printable

_ANY_WIDTH = 1_000_000


def format_table(rows: Iterable[Sequence[str]], alignments: str, box: Box | None = None) -> str:
    """Lay out rows of plain text as a table, as wide as they need: nothing is wrapped, cut or read as markup.

    Args:
        rows: The cells of each row, with the heading first if there is one. A cell may have several lines.
        alignments: A `<` (left) or a `>` (right) for each column.
        box: One of `rich.box`, to frame the heading and every row. Without it, two spaces part the columns.

    Returns:
        The table's lines, without colours, trailing spaces or a final newline. No rows give "".
    """
    cells = [[Text(printable(cell)) for cell in row] for row in rows]
    if not cells:
        return ""
    columns = [Column(justify="right" if side == ">" else "left") for side in alignments]
    table = Table(*columns, box=box, show_header=bool(box), show_lines=True, pad_edge=bool(box))
    if box:
        for column, heading in zip(columns, cells.pop(0), strict=True):
            column.header = heading
    for row in cells:
        table.add_row(*row)
    lines = Console(width=_ANY_WIDTH, force_terminal=False).render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)

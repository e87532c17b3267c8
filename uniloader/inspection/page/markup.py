"""Building HTML so that text cannot become markup: only what `tag` has made is taken as it is."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from uniloader.utils.credentials import redact
from uniloader.utils.errors import printable

_VOID = frozenset({"img", "meta", "link"})


@dataclass(frozen=True)
class Html:
    """Finished markup. It is no `str`, so formatting it into a text cannot make that text trusted."""

    markup: str


def tag(element: str, /, *children: Any, **attributes: Any) -> Html:
    """Children are `Html`, text, None or lists of these. `class_` is `class`, and `font_size` `font-size`."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for name, value in attributes.items()
        if value is not None
    )
    rest = "" if element in _VOID else f"{_joined(children)}</{element}>"
    return Html(f"<{element}{written}>{rest}")


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> Html:
    head = tag("tr", [tag("th", heading) for heading in headings])
    return tag("table", head, [tag("tr", [tag("td", cell) for cell in row]) for row in rows])


def _joined(child: Any) -> str:
    if isinstance(child, list | tuple):
        return "".join(map(_joined, child))
    return "" if child is None else child.markup if isinstance(child, Html) else _escaped(child)


def _escaped(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else redact(str(value))
    return html.escape(text if text.isprintable() else printable(text))

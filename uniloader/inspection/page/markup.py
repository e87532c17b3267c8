"""Building an HTML page so that text cannot become markup: only what `tag` has made is taken as it is."""

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from uniloader.inspection.page.style import STYLE
from uniloader.utils.credentials import redact
from uniloader.utils.errors import printable

_VOID = frozenset({"img", "meta", "link"})
_STYLE_HASH = base64.b64encode(hashlib.sha256(STYLE.encode()).digest()).decode()
_POLICY = (
    f"default-src 'none'; img-src data:; style-src 'sha256-{_STYLE_HASH}'; "
    "base-uri 'none'; form-action 'none'"
)


@dataclass(frozen=True)
class Html:
    """Finished markup. It is no `str`, so formatting it into a text cannot make that text trusted."""

    markup: str


def tag(element: str, /, *children: Any, **attributes: Any) -> Html:
    """Return an element, with its text and attributes escaped.

    Children are `Html`, text, None or lists of these. The attribute `class_` is written as `class`, and
    `font_size` as `font-size`.
    """
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for name, value in attributes.items()
        if value is not None
    )
    rest = "" if element in _VOID else f"{_joined(children)}</{element}>"
    return Html(f"<{element}{written}>{rest}")


def svg(label: str, width: int, height: int, *children: Any) -> Html:
    """Return a drawing whose coordinates span `width` and `height`. `label` is for screen readers."""
    return tag("svg", children, viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> Html:
    """Return a table with a row of headings."""
    head = tag("tr", [tag("th", heading) for heading in headings])
    return tag("table", head, [tag("tr", [tag("td", cell) for cell in row]) for row in rows])


class Section(NamedTuple):
    """A part of a page, with a heading and a link in the bar at the top."""

    title: str
    about: str
    content: Sequence[Html | None]


def document(title: str, about: str, lead: Sequence[Any], sections: Sequence[Section]) -> str:
    """Return a whole page: its heading, the `lead` below that, and then the sections."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),  # or browsers would ask a server for one
        tag("title", f"{title} · uniloader"),
        tag("style", Html(STYLE)),
    )
    links = [tag("a", section.title, href=f"#s{n}") for n, section in enumerate(sections)]
    parts = [
        tag("section", tag("h2", section.title, tag("small", section.about)), section.content, id=f"s{n}")
        for n, section in enumerate(sections)
    ]
    main = tag("main", tag("h1", title, tag("small", about)), lead, parts)
    body = tag("body", tag("nav", tag("b", "uniloader"), links), main)
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en').markup}\n"


def notices(texts: Iterable[str]) -> Html:
    """Return each text as a highlighted paragraph."""
    return tag("div", [tag("p", text, class_="notice") for text in texts])


def _joined(child: Any) -> str:
    if isinstance(child, list | tuple):
        return "".join(map(_joined, child))
    return "" if child is None else child.markup if isinstance(child, Html) else _escaped(child)


def _escaped(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else redact(str(value))
    return html.escape(text if text.isprintable() else printable(text))

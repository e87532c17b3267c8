"""A page's frame, style and elements. Text never becomes markup: only what `tag` made is taken as it is."""

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from uniloader.utils.credentials import redact
from uniloader.utils.errors import printable

_VOID = frozenset({"img", "meta", "link"})
_PALETTE = ("#2f7de1", "#e8730c", "#13a06b", "#c74bb4", "#8467e8", "#b89500", "#0aa2b5", "#dd4656")

_RULES = """
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2230; --soft: #626c7e;
  --line: #dfe3ea; --chip: #eef1f6; --mark: #ffe3b0; --learnt: #d5f5e3; --warn: #c2410c }
@media (prefers-color-scheme: dark) { :root { --page: #12151b; --card: #1b2029; --ink: #e6e9ef;
  --soft: #98a2b5; --line: #2e3542; --chip: #272e3b; --mark: #614313; --learnt: #124632;
  --warn: #fb923c } }
* { box-sizing: border-box }
body { margin: 0; background: var(--page); color: var(--ink); font: 14px/1.45 system-ui, sans-serif;
  overflow-wrap: anywhere }
nav { position: sticky; top: 0; z-index: 1; display: flex; gap: 20px; padding: 10px 24px; overflow-x: auto;
  white-space: nowrap; background: var(--card); border-bottom: 1px solid var(--line) }
nav a { color: var(--soft); text-decoration: none } nav a:hover { color: var(--ink) }
main { max-width: 1500px; margin: auto; padding: 0 24px 48px }
section { scroll-margin-top: 52px }
h1 { font-size: 22px; margin: 18px 0 12px } h2 { font-size: 18px; margin: 26px 0 6px }
h3 { font-size: 13px; margin: 10px 0 6px } p { margin: 0 }
small { margin-left: 10px; color: var(--soft); font-size: 13px; font-weight: 400 }
.plots, .cards { display: grid; gap: 12px; margin: 10px 0 }
.plots { grid-template-columns: repeat(auto-fill, minmax(min(100%, 490px), 1fr)) }
.cards { grid-template-columns: repeat(auto-fill, minmax(min(100%, 280px), 1fr)) }
.cards.wide { grid-template-columns: repeat(auto-fill, minmax(min(100%, 520px), 1fr)) }
article, .plots > figure, .rows { padding: 12px; background: var(--card); border: 1px solid var(--line);
  border-radius: 8px; min-width: 0 }
article { display: flex; flex-direction: column; gap: 8px }
figure { margin: 0 } figcaption { color: var(--soft); font-size: 12px }
.plots figcaption, .rows figcaption { color: var(--ink); font-size: 13px; font-weight: 600;
  margin-bottom: 6px }
svg { display: block; width: 100% }
.images { display: grid; grid-template-columns: 1fr 1fr; gap: 8px }
.images .strip { grid-column: 1 / -1 }
.frames { display: grid; grid-template-columns: repeat(auto-fit, minmax(96px, 1fr)); gap: 2px }
.frames svg { max-height: 340px } .strip svg { max-height: 140px }
.box rect, .box line, .window, .curve { fill: none; stroke: currentColor; stroke-width: 1.5;
  vector-effect: non-scaling-stroke }
.box line { stroke-dasharray: 4 3 } .box circle, .bar { fill: currentColor }
.box.referent rect { stroke-width: 4 } .curve { stroke-width: 2 }
.box text { fill: #fff; stroke: #000; stroke-width: .22em; stroke-linejoin: round; paint-order: stroke }
.band { fill: currentColor; opacity: .8 }
.window { color: #ffd21f; stroke-width: 2 }
.grid { stroke: var(--line) } .tick { fill: var(--soft); font-size: 11px }
.marker { stroke: var(--warn); stroke-dasharray: 4 3 } .bar.over { fill: var(--warn) }
.chips { display: flex; flex-wrap: wrap; gap: 3px; font: 11.5px/1.5 ui-monospace, monospace }
.chips > span { padding: 0 4px; border-radius: 3px; background: var(--chip) }
.chips .special { color: var(--soft) } .chips .target { box-shadow: inset 0 -2px #13a06b }
.chips .replaced { background: var(--mark) }
.turns { font: 12.5px/1.7 ui-monospace, monospace; white-space: pre-wrap }
.turn { padding: 6px 0; border-top: 1px solid var(--line) }
.turn span[title]:hover { outline: 1px solid var(--soft) }
.turn .special, .medium .special { padding: 0 3px; border: 1px solid var(--line); border-radius: 4px;
  background: var(--chip); color: var(--soft); font-size: 11px }
.turn .target, .counts .target { background: var(--learnt); color: var(--ink); font-weight: 600;
  border-bottom: 2px solid #13a06b }
.counts { font-size: 12px }
.medium { width: fit-content; max-width: 100%; margin: 4px 0; padding: 6px; border: 1px solid var(--line);
  border-radius: 6px }
.medium > div { display: flex; flex-wrap: wrap; gap: 8px } .medium figure { width: 220px }
.medium.image svg { max-height: 200px } .medium.video, .medium.video figure { width: 100% }
.rows { margin: 10px 0 } .row { margin-bottom: 8px } .row > svg { height: 40px }
.row table { max-width: 640px }
.row rect { fill: currentColor } .row .room { fill: none; stroke: var(--line) }
.row line { stroke: var(--ink); stroke-width: 3 }
.row text { fill: var(--soft); font-size: 11px } .row tspan { fill: var(--ink); font-weight: 600 }
.rows .image { color: #2f7de1 } .rows .trained { color: #13a06b } .rows .other { color: #a3acbb }
.rows .padding { color: #e8730c }
.text { white-space: pre-wrap; max-height: 9em; overflow: auto }
.legend { display: flex; flex-wrap: wrap; gap: 2px 14px; font-size: 12px }
ul, ol { margin: 0; padding-left: 22px; max-height: 12em; overflow: auto; font-size: 13px }
dl { display: grid; grid-template-columns: auto 1fr; gap: 0 10px; margin: 0; font-size: 12px }
dt { color: var(--soft); overflow-wrap: normal } dd { margin: 0; white-space: pre-wrap }
details { margin-top: auto; font-size: 12px } summary { cursor: pointer; color: var(--soft) }
.notice { margin: 8px 0; padding: 6px 10px; background: var(--mark); border-radius: 6px }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 5px 6px; text-align: right; border-top: 1px solid var(--line) }
th { color: var(--soft); font-size: 12px; font-weight: 400; border: 0 }
th:first-child, td:first-child { text-align: left }
"""

_STYLE = _RULES + "".join(f".c{number} {{ color: {value} }}\n" for number, value in enumerate(_PALETTE))
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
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
        tag("style", Html(_STYLE)),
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


def colour(number: int) -> str:
    """Return the CSS class that gives the `number`-th series or box its colour."""
    return f"c{number % len(_PALETTE)}"


def _joined(child: Any) -> str:
    if isinstance(child, list | tuple):
        return "".join(map(_joined, child))
    return "" if child is None else child.markup if isinstance(child, Html) else _escaped(child)


def _escaped(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else redact(str(value))
    return html.escape(text if text.isprintable() else printable(text))

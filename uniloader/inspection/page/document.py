"""The frame of a page."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from uniloader.inspection.page.markup import Html, tag
from uniloader.inspection.page.style import STYLE

_STYLE_HASH = base64.b64encode(hashlib.sha256(STYLE.encode()).digest()).decode()
_POLICY = (
    f"default-src 'none'; img-src data:; style-src 'sha256-{_STYLE_HASH}'; "
    "base-uri 'none'; form-action 'none'"
)


class Section(NamedTuple):
    title: str
    about: str
    content: Sequence[Html | None]


def document(title: str, about: str, lead: Sequence[Any], sections: Sequence[Section]) -> str:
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
    return tag("div", [tag("p", text, class_="notice") for text in texts])

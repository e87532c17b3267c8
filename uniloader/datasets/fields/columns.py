"""The ways to name a column: dotted paths, templates and patterns."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Any

from uniloader.datasets.fields.names import Shape
from uniloader.datasets.fields.values import Embedded, as_extra, parsed
from uniloader.io.parsing.tables import column_name
from uniloader.utils.errors import ConfigError

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def columns_in(spec: str) -> list[str]:
    """The columns that a template such as `{folder}/{id}.jpg` names. Any other text names one."""
    return _PLACEHOLDER.findall(spec) or [spec]


def template_pieces(spec: str) -> list[str]:
    """A template's texts and columns in turn, or a list of one text if `spec` is no template."""
    return _PLACEHOLDER.split(spec)


def stated(spec: str, shape: Shape, any_case: bool) -> list[str]:
    """The columns that a name or a template in a format's order of preference stands for."""
    if any_case and spec not in shape:
        return [column for column in shape if column.lower() == spec]
    return [spec] if all(column in shape for column in columns_in(spec)) else []


def resolve(spec: str, shape: Shape) -> list[str]:
    """The user's `spec` as the row spells it: one path or template, those that a pattern matches, or none."""
    pieces = template_pieces(spec)
    if len(pieces) > 1 and spec not in shape:
        found = [resolve(column, shape) for column in pieces[1::2]]
        if not all(found):
            return []
        pieces[1::2] = [f"{{{columns[0]}}}" for columns in found]
        return found[0] if pieces[::2] == ["", ""] else ["".join(pieces)]
    parts = spec.split(".")
    for same in (str, column_name):
        for length in range(len(parts), 0, -1):
            start = same(".".join(parts[:length]))
            for column in shape:
                if same(column) == start:
                    return [".".join([column, *parts[length:]])]
                if length == len(parts) and same(column).startswith(f"{start}."):
                    return [".".join(column.split(".")[:length])]
    matches = [
        column for column in shape if "*" in spec and fnmatch.fnmatchcase(column.lower(), spec.lower())
    ]
    return in_counting_order(matches)


def in_counting_order(columns: Iterable[str]) -> list[str]:
    """The `columns` sorted so that `2.jpg` comes before `10.jpg`."""
    return sorted(columns, key=lambda column: re.sub(r"\d+", lambda number: number[0].zfill(20), column))


def dig(value: Any, path: str) -> Any:
    """What is at a dotted `path`, or None. A name may hold dots, and leads into each item of a list."""
    if isinstance(value, dict):
        if path in value:
            return value[path]
        if len(pieces := template_pieces(path)) > 1:
            cells = [dig(value, column) for column in pieces[1::2]]
            pieces[1::2] = [str(int(c) if isinstance(c, float) and c.is_integer() else c) for c in cells]
            return None if None in cells or "" in cells else "".join(pieces)
        heads = (path[:at] for at, letter in reversed(list(enumerate(path))) if letter == ".")
        head = next((head for head in heads if head in value), None)
        return None if head is None else dig(parsed(as_extra(value[head])), path[len(head) + 1 :])
    if isinstance(value, Embedded):
        return {"bytes": value, "path": value.name}.get(path)
    if not isinstance(value, list):
        return None
    head, _, rest = path.partition(".")
    if not head.isdecimal():
        return [
            found for item in value if not isinstance(item, list) and (found := dig(item, path)) is not None
        ]
    item = value[int(head)] if int(head) < len(value) else None
    return dig(item, rest) if rest else item


def require_placeholder(path_template: str | None, example: str) -> None:
    """Raise a `ConfigError` if the option `PATH_TEMPLATE` is given, and would name one file for all rows."""
    if path_template and not _PLACEHOLDER.search(path_template):
        raise ConfigError(f'PATH_TEMPLATE {path_template!r} names no field. Write it like "{example}".')

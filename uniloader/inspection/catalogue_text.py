"""The catalogue of components for a terminal, and as the manual's reference."""

import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence

from uniloader.inspection.catalogue import RECIPES, Entry, Option

_Kinds = Mapping[str, Sequence[Entry]]

_WIDTH = 110
_NOTES = {
    "TRANSFORMS": "Also `torchvision.NAME`, for a pixel transform of `torchvision.transforms.v2`.",
    RECIPES: "Give one to `--config-file`, or as a config's `_BASE_`.",
}
_INTRODUCTION = """# Components

`make docs` writes this page from the registries. `uniloader list` shows the same for your installation, with
its plug-ins. A config writes a component as its name, or as `{NAME: its name, OPTION: value}`. Descriptions
spell the options in lower case, as Python callers do."""


def as_text(kinds: _Kinds, described: Collection[str] = ()) -> str:
    """Each entry's first line and options. Those `described` get their whole description."""
    lines = []
    for kind, entries in kinds.items():
        lines += ["", kind]
        for entry in entries:
            summary, _, rest = entry.description.partition("\n")
            origin = f" (from {entry.module})" if entry.module else ""
            lines.append(f"  {entry.name}{origin}{': ' if summary else ''}{summary}")
            if entry.name in described:
                texts = filter(None, [rest.strip("\n"), *(text for _, text in entry.inherited)])
                lines += [textwrap.indent(text, "      ") + "\n" for text in texts]
            lines += [f"      {_option_line(option)}" for option in entry.options]
        lines += [f"  {_NOTES[kind]}"] if kind in _NOTES else []
    return "\n".join(lines[1:])


def as_markdown(kinds: _Kinds) -> str:
    blocks = [_INTRODUCTION, " · ".join(f"[{kind.title()}](#{kind.lower()})" for kind in kinds)]
    for kind, entries in kinds.items():
        blocks += [f"## {kind.title()}", _NOTES.get(kind, "")]
        for entry in entries:
            blocks += [f"### {entry.name}", *_paragraphs(entry.description), _option_table(entry.options)]
            links = [f"[{base}](#{base.lower()}-options)" for base, _ in entry.inherited]
            blocks += [f"Its shared options: {', '.join(links)}."] if links else []
        for base, text in dict(pair for entry in entries for pair in entry.inherited).items():
            blocks += [f"### {base} options", *_paragraphs(text)]
    return "\n\n".join(filter(None, blocks))


def _option_line(option: Option) -> str:
    others = [choice for choice in option.choices if choice != option.default]
    choices = f"  (or {', '.join(others)})" if others else ""
    return f"{option.name}{' (required)' if option.default is None else f': {option.default}'}{choices}"


def _option_table(options: Sequence[Option]) -> str:
    rows = []
    for option in options:
        default = "required" if option.default is None else f"`{option.default}`"
        others = [f"`{choice}`" for choice in option.choices if choice != option.default]
        default += f" (or {', '.join(others)})" if others else ""
        rows.append(f"| `{option.name}` | " + default.replace("|", "\\|") + " |")
    return "\n".join(["| Option | Default |", "|---|---|", *rows]) if rows else ""


def _paragraphs(docstring: str) -> Iterator[str]:
    """A docstring's prose as it is, and its `Args:` as a list."""
    for paragraph in docstring.split("\n\n"):
        if not paragraph.startswith("Args:\n"):
            yield paragraph
            continue
        items = []
        for item in re.split(r"\n(?=\S)", textwrap.dedent(paragraph.removeprefix("Args:\n"))):
            names, _, text = " ".join(item.split()).partition(": ")
            line = f"- {', '.join(f'`{name}`' for name in names.upper().split(', '))}: {text}"
            items.append(textwrap.fill(line, _WIDTH, subsequent_indent="  ", break_on_hyphens=False))
        yield "\n".join(items)

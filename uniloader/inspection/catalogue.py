"""The registered components, with the options that a config can give them."""

import ast
import inspect
import json
import textwrap
import typing
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from uniloader import config
from uniloader.config.components import _annotations
from uniloader.config.recipes import recipes
from uniloader.config.registry import BUILT_IN
from uniloader.structures import Metadata
from uniloader.utils.errors import ConfigError, suggest

RECIPES = "RECIPES"

_OF_A_TASK = {
    *("root_cfg", "stage", "topology", "stream_key", "batch_size", "tokenizer", "metadata"),
    *("dataset", "train_dataset", "task", "task_name", "task_transforms"),
}
CONTEXT = {
    "DATASETS": {"root_cfg", "stage", "topology", "batch_size", "tokenizer", "inside_datasets"},
    "SAMPLERS": _OF_A_TASK,
    "TRANSFORMS": _OF_A_TASK,
    "TOKENIZERS": {"root_cfg"},
    "TASKS": _OF_A_TASK - {"task"},
    "MIXERS": {"root_cfg", "stage", "topology", "task_weights", "task_sizes"},
    "CACHES": _OF_A_TASK | {"sizing"},
    "MODELS": {"root_cfg"},
    "HEADS": _OF_A_TASK | {"encoders"},
    "EVALUATORS": _OF_A_TASK | {"output_dir"},
}
"""For each kind, the parameters that a run fills in, and that are therefore no options."""


class Option(NamedTuple):
    """`default` is as a config would write it, or None for an option that must be given."""

    name: str
    default: str | None
    choices: tuple[str, ...] = ()


class Entry(NamedTuple):
    name: str
    description: str
    options: Sequence[Option] = ()
    module: str | None = None
    """Of a component that is not built in."""
    inherited: Sequence[tuple[str, str]] = ()
    """The name and description of each base class that explains some of the options."""


def catalogue(names: Sequence[str] = ()) -> dict[str, list[Entry]]:
    """The entries of each kind. `names` keeps only these kinds and components."""
    kinds = {
        kind: [_entry(kind, name, factory) for name, factory in sorted(getattr(config, kind))]
        for kind in CONTEXT
    }
    kinds[RECIPES] = [
        Entry(name, _opening_comment(file.read_text("utf-8"))) for name, file in recipes().items()
    ]
    known = [*map(str.lower, kinds), *(entry.name for entries in kinds.values() for entry in entries)]
    for name in names:
        if name not in known and name.upper() not in kinds:
            raise ConfigError(f"there is no kind or component {name}. {suggest(name, known)}")
    whole = {name.upper() for name in names} if names else set(kinds)
    chosen = {
        kind: [e for e in entries if kind in whole or e.name in names] for kind, entries in kinds.items()
    }
    return {kind: entries for kind, entries in chosen.items() if entries}


def _entry(kind: str, name: str, factory: Any) -> Entry:
    options = _options(factory, CONTEXT[kind])
    bases = [(base.__name__, _own_description(base)) for base in getattr(factory, "__mro__", ())[1:]]
    marks = [mark.format(option.name.lower()) for option in options for mark in ("`{}`", " {}:", " {},")]
    return Entry(
        name,
        _own_description(factory),
        options,
        None if factory in BUILT_IN else factory.__module__,
        [(base, text) for base, text in bases if base != "Module" and any(mark in text for mark in marks)],
    )


def _own_description(component: Any) -> str:
    return inspect.cleandoc(component.__doc__ or "")


def _options(factory: Any, context: set[str]) -> list[Option]:
    annotations = _annotations(factory)
    options = {
        p.name.upper(): Option(
            p.name.upper(),
            None if p.default is p.empty else _as_yaml(p.default),
            tuple(_choices(annotations.get(p.name))),
        )
        for p in inspect.signature(factory).parameters.values()
        if p.name not in context and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if Metadata not in typing.get_args(annotations.get(p.name))  # only Python can give one
    }
    read = _options_read(getattr(factory, "from_config", None))
    if not read:
        return list(options.values())
    # A from_config may leave an option out unless it is given, so that the signature's default holds.
    return [
        options.get(name, Option(name, None)) if own is None else Option(name, own)
        for name, own in read.items()
    ]


def _options_read(from_config: Any) -> dict[str, str | None]:
    """The options that a user's `from_config` reads by name, with the defaults that it gives them."""
    if from_config is None or from_config.__module__.startswith("uniloader."):
        return {}
    try:
        source = textwrap.dedent(inspect.getsource(from_config))
        nodes = list(ast.walk(ast.parse(source)))
    except (OSError, SyntaxError):  # with no source to read, the signature is the best guide
        return {}
    if "plain_arguments" in source or "super()" in source:
        return {}
    cfg = next(iter(inspect.signature(from_config).parameters))
    read: dict[str, str | None] = {}
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), method), arguments) if owner == cfg:
                match arguments:
                    case [ast.Constant(str(name)), default] if method in ("get", "path"):
                        is_literal = isinstance(default, ast.Constant)
                        read[name] = (
                            _as_yaml(ast.literal_eval(default)) if is_literal else ast.unparse(default)
                        )
                    case [*_, ast.Constant(str(name))]:
                        read.setdefault(name, "null" if method == "get" else None)
            case ast.Subscript(ast.Name(owner), ast.Constant(str(name))) | ast.Attribute(
                ast.Name(owner), name
            ):
                if owner == cfg:
                    read.setdefault(name, None)
    return {name: default for name, default in read.items() if name.isupper()}


def _choices(annotation: Any) -> Iterator[str]:
    for argument in typing.get_args(annotation):
        yield from [str(argument)] if typing.get_origin(annotation) is Literal else _choices(argument)


def _as_yaml(value: Any) -> str:
    if isinstance(value, str) and value.isidentifier():
        return value
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_yaml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=lambda other: type(other).__name__)


def _opening_comment(text: str) -> str:
    lines = []
    for line in text.splitlines():
        if not line.startswith("#"):
            break
        lines.append(line.lstrip("# "))
    return "\n".join(lines)

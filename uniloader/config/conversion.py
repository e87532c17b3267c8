"""Lossless conversion of config values to the type that a default or an annotation declares."""

import collections.abc
import pathlib
import types
import typing
from typing import Annotated, Any, Literal, Union

from uniloader.utils.errors import ConfigError, suggest

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}
_SEQUENCES = (list, tuple, collections.abc.Sequence)
_MAPPINGS = (dict, collections.abc.Mapping)


class _MismatchError(Exception):
    """A value cannot be converted to a type without loss."""


def convert(value: Any, annotation: Any, place: str) -> Any:
    """Return `value` converted to the type `annotation`, or raise a `ConfigError` that names `place`.

    Types that YAML cannot express are not checked.
    """
    try:
        return _convert(value, annotation)
    except _MismatchError:
        hint = ""
        if typing.get_origin(annotation) is Literal and isinstance(value, str):
            hint = " " + suggest(value, map(str, typing.get_args(annotation)))
        raise ConfigError.at(place, f"expected {_describe(annotation)}, got {value!r}.{hint}") from None


def _convert(value: Any, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        return _convert(value, arguments[0])
    if origin in (Union, types.UnionType):
        return _convert_to_any(value, arguments)
    if origin is Literal:
        if value not in arguments:
            raise _MismatchError
        return value
    if origin in _WORDS:
        return _convert_scalar(value, origin)
    if origin is pathlib.Path:
        return pathlib.Path(_convert_scalar(value, str))
    if origin in _SEQUENCES:
        return _convert_sequence(value, origin, arguments)
    if origin in _MAPPINGS:
        if not isinstance(value, collections.abc.Mapping):
            raise _MismatchError
        return {key: _convert(item, arguments[1] if arguments else Any) for key, item in value.items()}
    return value


def _convert_to_any(value: Any, choices: tuple[Any, ...]) -> Any:
    for choice in sorted(choices, key=lambda choice: choice is not type(value)):
        try:
            return _convert(value, choice)
        except _MismatchError:
            continue
    raise _MismatchError


def _convert_scalar(value: Any, kind: type) -> Any:
    if type(value) is kind:
        return value
    if type(value) is int and kind in (float, str):
        return kind(value)
    if type(value) is float and kind is int and value.is_integer():
        return int(value)
    raise _MismatchError


def _convert_sequence(value: Any, origin: Any, arguments: tuple[Any, ...]) -> Any:
    if not isinstance(value, list | tuple):
        raise _MismatchError
    fixed_length = origin is tuple and arguments and arguments[-1] is not Ellipsis
    kinds = arguments if fixed_length else (arguments[:1] or (Any,)) * len(value)
    if len(kinds) != len(value):
        raise _MismatchError
    items = [_convert(item, kind) for item, kind in zip(value, kinds, strict=True)]
    return tuple(items) if origin is tuple else items


def _describe(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        return _describe(arguments[0])
    if origin in (Union, types.UnionType):
        return " or ".join(_describe(choice) for choice in arguments if choice is not type(None))
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if origin is tuple and arguments and arguments[-1] is not Ellipsis:
        return f"a list of {len(arguments)} items, each {_describe(arguments[0])}"
    if origin in _SEQUENCES:
        return f"a list in [brackets], each item {_describe(arguments[0])}" if arguments else "a list"
    return "a mapping" if origin in _MAPPINGS else _WORDS.get(origin, "a value")

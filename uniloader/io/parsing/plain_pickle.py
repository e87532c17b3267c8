"""Pickles of plain data. No name in one is ever imported, so none can run code."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from uniloader.io import storage
from uniloader.utils.errors import DataError, printable


class _NotPlainError(Exception):
    """Its message names what the pickle holds besides plain data."""


def _bytes_from_text(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise _NotPlainError(f"text in the codec {encoding}")
    return text.encode("latin-1")


# The older protocols spell sets and bytes as calls of these names.
_SPELT_AS_CALLS: dict[str, Callable[..., Any]] = {
    "builtins.set": lambda items=(): set(items),
    "builtins.frozenset": lambda items=(): frozenset(items),
    "builtins.bytes": lambda: b"",
    "_codecs.encode": _bytes_from_text,
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name not in _SPELT_AS_CALLS:
            raise _NotPlainError(full_name)
        # A new function each time, since a pickle may set attributes on whatever it is handed.
        return lambda *arguments: _SPELT_AS_CALLS[full_name](*arguments)


def load_plain(location: str) -> Any:
    """The lists, tuples, sets, dicts, texts, bytes and numbers in a pickle, also one of Python 2."""
    content = storage.read_bytes(location)
    try:
        try:
            value = _PlainUnpickler(io.BytesIO(content), encoding="utf-8").load()
        except UnicodeDecodeError:  # Python 2's byte strings do not name their encoding
            value = _PlainUnpickler(io.BytesIO(content), encoding="latin-1").load()
        _refuse_functions(value)
    except _NotPlainError as error:
        raise DataError(
            f"{location}: this pickle holds {printable(str(error)):.100}, but only plain data is loaded, as "
            "anything else can run code. Save it again with only lists, dicts, texts and numbers."
        ) from None
    except Exception as error:  # the pickle module documents no bound on what damaged input raises
        raise DataError(
            f"{location}: not readable as a pickle ({printable(str(error)):.100}). Copy the file again."
        ) from error
    return value


def _refuse_functions(value: Any) -> None:
    """Raise if `value` holds a function, as a pickle may name a set's constructor without calling it."""
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict | list | tuple | set | frozenset):
            if id(item) not in seen:
                seen.add(id(item))
                waiting.extend([*item, *item.values()] if isinstance(item, dict) else item)
        elif callable(item):
            raise _NotPlainError("a function")

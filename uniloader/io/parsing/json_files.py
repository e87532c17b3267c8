"""JSON annotation files, and the fields of their entries."""

import json
from typing import Any

from uniloader.io import storage
from uniloader.utils.errors import DataError

_KINDS = {str: "text", int: "a whole number", float: "a number", list: "a list", dict: "an object"}
_REQUIRED: Any = object()
_EXACT_FLOATS = 2**53


def read_json(location: str) -> Any:
    """A whole JSON document."""
    try:
        return json.loads(storage.read_bytes(location))  # given bytes, it detects the encoding and a BOM
    except json.JSONDecodeError as error:
        raise DataError(
            f"{location}, line {error.lineno}, column {error.colno}: broken JSON ({error.msg}). "
            "Fix the file, or copy it again if it was cut short."
        ) from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{location}: not readable as JSON ({error}). Save it as UTF-8 JSON.") from None


def field(
    entry: Any,
    names: str | tuple[str, ...],
    kinds: type | tuple[type, ...],
    where: str,
    default: Any = _REQUIRED,
) -> Any:
    """`entry`'s value under the first of `names` that it has. `where` is the file and row, for errors."""
    if not isinstance(entry, dict):
        raise DataError(f"{where}: expected a JSON object, got {entry!r:.60}. Is this the right format?")
    names = (names,) if isinstance(names, str) else names
    for name in names:
        value = entry.get(name)
        if value is None:
            continue
        if isinstance(value, kinds):
            return value
        allowed = kinds if isinstance(kinds, tuple) else (kinds,)
        if int in allowed and isinstance(value, float) and value.is_integer():
            if abs(value) < _EXACT_FLOATS:  # pandas writes 42 as 42.0 once a column has had a gap
                return int(value)
            raise DataError(f'{where}: "{name}" {value} may have lost digits. Write it as an integer.')
        expected = " or ".join(_KINDS[kind] for kind in allowed if kind is not int or float not in allowed)
        raise DataError(f'{where}: "{name}" should be {expected}, not {value!r:.60}. Fix the entry.')
    if default is _REQUIRED:
        raise DataError(f'{where}: "{names[0]}" is missing. Add it, or check that this is the right format.')
    return default

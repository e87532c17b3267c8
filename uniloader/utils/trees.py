"""Walking nested mappings."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(tree: Mapping[Any, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each value that is no mapping, after the keys that lead to it, as text."""
    for key, value in tree.items():
        keys = (*above, str(key))
        yield from leaves(value, keys) if isinstance(value, Mapping) else [(keys, value)]

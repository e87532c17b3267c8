"""Brace ranges, as in `{00000..00331}.tar` and `{train,val}.parquet`."""

import itertools
import math
import re
from collections.abc import Sequence

from uniloader.io.storage.errors import bad_file

MAX_NAMES = 1_000_000

_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*,[^{}]*)\}")


def expand_braces(pattern: str) -> list[str]:
    """The names that `pattern` stands for, as in a shell. Braces do not nest."""
    pieces = _BRACES.split(pattern)
    choices = [_choices(piece) if i % 2 else ([piece], 0) for i, piece in enumerate(pieces)]
    if math.prod(len(values) for values, _ in choices) > MAX_NAMES:
        raise bad_file(pattern, f"these braces name over {MAX_NAMES:,} files. Check the range.")
    texts = [[str(value).zfill(width) for value in values] for values, width in choices]
    return ["".join(parts) for parts in itertools.product(*texts)]


def _choices(inside: str) -> tuple[Sequence[int | str], int]:
    """The values, and the width to which zeros pad them."""
    if "," in inside:
        return inside.split(","), 0
    first, last = inside.split("..")
    padded = any(len(bound) > 1 and bound.startswith("0") for bound in (first, last))
    step = 1 if int(first) <= int(last) else -1
    return range(int(first), int(last) + step, step), max(len(first), len(last)) if padded else 0

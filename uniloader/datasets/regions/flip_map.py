"""Which predicates turn into which in a mirror."""

import logging
import re
from collections.abc import Sequence

from uniloader.utils.errors import ConfigError, suggest

logger = logging.getLogger(__name__)

FlipPairs = list[tuple[str, str]]

# "to the left of" and "on right side" are directions; "right next to" and "left on" are not.
_DIRECTION = re.compile(
    r"(?<![a-z])(left|right)(?=([ _-]hand)?([ _](side|corner|edge))?([ _](of|to|from))?$)"
)


def mirrored(predicate: str) -> str:
    """What `predicate` becomes in a mirror: itself, unless it names a side."""
    return _DIRECTION.sub(lambda side: "right" if side[1] == "left" else "left", predicate)


def build_flip_map(predicate_names: Sequence[str], pairs: FlipPairs | None = None) -> dict[int, int]:
    """The map that swaps the named `pairs`, by default the predicates that differ in left and right."""
    ids = {name: number for number, name in enumerate(predicate_names)}
    if pairs is None:
        directional = [name for name in ids if mirrored(name) != name]
        if lone := [name for name in directional if mirrored(name) not in ids]:
            logger.warning("The predicates %s have no mirror image, so a flip makes them background.", lone)
        return {ids[name]: ids.get(mirrored(name), 0) for name in directional}
    swaps: dict[int, int] = {}
    for name, other in (ordered for pair in pairs for ordered in (pair, pair[::-1])):
        if name not in ids:
            raise ConfigError(f"FLIP_PAIRS names {name!r}, which is no predicate. {suggest(name, ids):.300}")
        if other in ids and swaps.setdefault(ids[name], ids[other]) != ids[other]:
            raise ConfigError(f"FLIP_PAIRS has {name!r} in two pairs. Keep one of them.")
    return swaps

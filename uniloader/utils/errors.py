"""The failures that a user can fix, as opposed to bugs."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """The commands print its message without a traceback, and exit with status 2."""


class ConfigError(UserError, ValueError):
    """A config, or an argument of a component, is wrong."""


class DataError(UserError):
    """A file is missing, malformed or undecodable. Training tolerates a few, one sample at a time."""


class WrongPathError(DataError):
    """A path leads to nothing, or to nothing of the kind wanted."""


class ResourceError(UserError):
    """A store is down, or a disk is full. No sample is to blame, so none is substituted."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` names, or else lists them."""
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known)}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    return f"Choose from: {', '.join(by_lower_case.values())}." if by_lower_case else "There are none."


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that users' data cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)

"""The failures that a user can fix, as opposed to bugs."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class UserError(Exception):
    """A mistake that the user can fix. The commands print it without a traceback, and exit with status 2."""

    place = ""
    """Where in the config the cause is, if the message begins with that."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it quotes users' data, and may reach a terminal by any way


class ConfigError(UserError, ValueError):
    """A config, or an argument of a component, is wrong."""

    @classmethod
    def at(cls, place: str, problem: str) -> "ConfigError":
        """Return the error for a `problem` at a `place` in the config, as `CfgNode.place` gives it."""
        error = cls(f"{place}: {problem}")
        error.place = place
        return error


class DataError(UserError):
    """A file is missing, malformed or undecodable. Training tolerates a few, one sample at a time."""


class WrongPathError(DataError):
    """A path leads to nothing, or to nothing of the kind wanted."""


class ResourceError(UserError):
    """A store is down, or a disk is full. No sample is at fault, so none is substituted."""


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Return the `known` name that `name` is most likely a misspelling of, if any."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of the `known` names, or else lists them."""
    names = sorted(set(known))
    if match := nearest(name, names):
        return f"Did you mean {match}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def printable(text: str) -> str:
    """Return `text` with control characters spelt out, so that users' data cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    """Return `module`, or raise a `ConfigError` with the line that installs the `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{needed_by} needs {module} ({error}). Run: pip install 'uniloader[{extra}]'"
        ) from error

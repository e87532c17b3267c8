"""Paths that may be URLs, which `os.path` would damage by collapsing `//`."""

import os
import re

_URL = re.compile(r"([\w.-]+:)?[A-Za-z][\w+.-]*://")


def is_url(location: str) -> bool:
    """Return whether `location` is like `s3://bucket/key`, or `profile:s3://bucket/key`."""
    return _URL.match(location) is not None


def absolute(location: str | os.PathLike[str]) -> str:
    """Return a location that means the same from any working directory."""
    if (location := os.fspath(location)).startswith("/"):  # the usual case, once for every sample
        return os.path.normpath(location)
    return location if is_url(location) else os.path.abspath(os.path.expanduser(location))


def join(root: str, name: str) -> str:
    """Return `name` below `root`, unless it is absolute already. Only a leading `./` is dropped."""
    if not root or is_url(name) or os.path.isabs(name):
        return name
    return f"{root.rstrip('/')}/{name.removeprefix('./')}"

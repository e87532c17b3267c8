"""The file that a command was asked to write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from uniloader.utils.atomic import atomic_path
from uniloader.utils.errors import ConfigError

PAGE_SUFFIXES = (".html", ".htm")


def checked_output(name: str | Path, *suffixes: str) -> Path:
    """Return `name` as an absolute path, after checking that it is a file with one of the `suffixes`.

    Call it before the work, so that a mistake in the name costs none.
    """
    path = Path(name).expanduser().absolute()
    if path.suffix.lower() not in suffixes or os.path.isdir(path):
        raise ConfigError(f"cannot write {path}. Give --output a file that ends in {' or '.join(suffixes)}.")
    return path


@contextmanager
def writing(path: str | Path, flag: str = "--output") -> Iterator[Path]:
    """Yield a temporary path that replaces `path` at the end. A failed write names the `flag` to change."""
    try:
        with atomic_path(path) as temporary:
            yield temporary
    except OSError as error:
        raise ConfigError(f"cannot write {path} ({error.strerror}). Choose another {flag}.") from error

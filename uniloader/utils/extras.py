"""Importing a package that only an extra installs."""

import importlib
from typing import Any

from uniloader.utils.errors import ConfigError


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    """Return `module`, or raise a `ConfigError` with the line that installs the `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{needed_by} needs {module} ({error}). Run: pip install 'uniloader[{extra}]'"
        ) from error

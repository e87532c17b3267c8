"""Installed packages that register components through an entry point."""

import inspect
from importlib import metadata

from uniloader.utils.errors import ConfigError

GROUP = "uniloader.plugins"

_waiting: list[metadata.EntryPoint] | None = None


def load_plugins() -> None:
    """Import each entry point's module, once per process. One that names a function is also called."""
    global _waiting
    if _waiting is None:
        _waiting = sorted(metadata.entry_points(group=GROUP), key=lambda entry: entry.name)
    while _waiting:
        entry = _waiting.pop(0)  # first, as a plug-in may itself look a component up
        try:
            if inspect.isfunction(loaded := entry.load()):
                loaded()
        except Exception as error:
            _waiting.insert(0, entry)
            package = entry.dist.name if entry.dist else entry.module
            raise ConfigError(
                f"the plug-in {entry.name} ({entry.value}) cannot be loaded: {error!r}. "
                f"Fix or uninstall the package {package}."
            ) from error

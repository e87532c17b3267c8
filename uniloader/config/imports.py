"""Importing users' code: the installed plug-ins, and the modules and files that a config names."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterable
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from uniloader.config.node import CfgNode
from uniloader.utils.errors import ConfigError

_waiting: list[metadata.EntryPoint] | None = None


def run_imports(cfg: CfgNode) -> list[tuple[str, str]]:
    """Import the plug-ins and the config's `IMPORTS`. Returns what `import_all` needs to do the same."""
    entries = [(str(name), cfg.place(f"IMPORTS.{number}")) for number, name in enumerate(cfg.IMPORTS)]
    import_all(entries)
    if cfg._added_keys:
        cfg._added_keys.update(cfg)
    return entries


def mentions(name: str, word: str) -> bool:
    """Whether the source of the module or `.py` file `name` has `word` in it. Nothing is imported."""
    file: str | None = name
    if not name.endswith(".py"):
        package, *parts = name.split(".")
        # One that has been imported has run, and may have no spec.
        spec = importlib.util.find_spec(package) if package and name not in sys.modules else None
        for part in parts:
            spec = spec and PathFinder.find_spec(part, spec.submodule_search_locations or [])
        file = spec.origin if spec else None
    return file is not None and os.path.isfile(file) and word.encode() in Path(file).read_bytes()


def import_all(entries: Iterable[tuple[str, str]]) -> None:
    """Import the plug-ins, then each (module or file, its place in the config), once per process."""
    load_plugins()
    for name, place in entries:
        if name.endswith(".py"):
            import_file(name, place)
            continue
        missing = ConfigError.at(place, f"there is no module {name}. Install it, or give a .py file's path.")
        if not name or name.startswith("."):
            raise missing
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise missing from None


def load_plugins() -> None:
    """Import each entry point's module, once per process. One that names a function is also called."""
    global _waiting
    if _waiting is None:
        _waiting = sorted(metadata.entry_points(group="uniloader.plugins"), key=lambda entry: entry.name)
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


def import_file(file: str, place: str) -> ModuleType:
    """Return the module of a `.py` file, which is imported once per process. Errors start with `place`."""
    path = os.path.realpath(file)
    stem = os.path.basename(path).removesuffix(".py")
    # The name follows from the path, so that a spawned process can unpickle the file's classes.
    name = f"{stem.replace('.', '_')}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    for known in (name, stem, "__main__"):
        if (own := getattr(sys.modules.get(known), "__file__", None)) and os.path.realpath(own) == path:
            return sys.modules[known]
    spec = importlib.util.spec_from_file_location(name, path)
    if not os.path.isfile(path) or spec is None or spec.loader is None:
        raise ConfigError.at(place, f"there is no file {path}. Give its path relative to the YAML file.")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module

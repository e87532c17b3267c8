"""Running the modules and files that a config names in `IMPORTS`."""

import hashlib
import importlib
import importlib.util
import os
import sys

from uniloader.config.node import CfgNode
from uniloader.config.plugins import load_plugins
from uniloader.utils.errors import ConfigError


def run_imports(cfg: CfgNode) -> None:
    """Import the installed plug-ins and each entry of `IMPORTS`, once per process."""
    load_plugins()
    for position, name in enumerate(map(str, cfg.IMPORTS)):
        place = cfg.place(f"IMPORTS.{position}")
        if name.endswith(".py"):
            _import_file(os.path.realpath(name), place)
            continue
        missing = f"{place}: there is no module {name}. Install it, or give the path of a .py file."
        if not name or name.startswith("."):
            raise ConfigError(missing)
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise ConfigError(missing) from None


def _import_file(path: str, place: str) -> None:
    stem = os.path.basename(path).removesuffix(".py")
    # The name follows from the path, so that a spawned process can unpickle the file's classes.
    name = f"{stem.replace('.', '_')}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    already = (getattr(sys.modules.get(known), "__file__", None) for known in (name, stem, "__main__"))
    if any(file and os.path.realpath(file) == path for file in already):
        return
    spec = importlib.util.spec_from_file_location(name, path)
    if not os.path.isfile(path) or spec is None or spec.loader is None:
        raise ConfigError(f"{place}: there is no file {path}. Give its path relative to the YAML file.")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise

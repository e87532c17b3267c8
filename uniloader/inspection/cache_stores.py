"""Listing and clearing the media caches of this machine."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from uniloader.config import CfgNode
from uniloader.io.caches.base import media_folder
from uniloader.io.caches.store import ABOUT, ENTRIES, TABLE, count_entries
from uniloader.loader.run_setup import RunSetup
from uniloader.utils.errors import ConfigError, ResourceError, suggest
from uniloader.utils.tables import format_table

_STORE_NAME = re.compile(r"\w+-\d+-[0-9a-f]{12}")


def chosen_tasks(cfg: CfgNode, names: Sequence[str]) -> list[str]:
    """Return the tasks that `--task` names, each once, or else all of the config's."""
    for name in names:
        if name not in cfg.TASKS:
            raise ConfigError(f"--task: the config has no task {name}. {suggest(name, cfg.TASKS)}")
    return list(dict.fromkeys(names or cfg.TASKS))


def stores_of_tasks(cfg: CfgNode, tasks: Sequence[str]) -> dict[Path, list[str]]:
    """Return the folder of each of these tasks' caches, which need not exist yet, and its tasks."""
    stores: dict[Path, list[str]] = {}
    for setup in map(RunSetup(cfg).task, chosen_tasks(cfg, tasks)):
        if setup.cache is not None:
            stores.setdefault(setup.cache.store.folder, []).append(setup.name)
    return stores


def all_stores(cfg: CfgNode) -> dict[Path, list[str]]:
    """Return the folder of every media cache in `CACHE_DIR`, each with an empty list of tasks."""
    folders = sorted(media_folder(cfg.CACHE_DIR).glob("*"))
    return {folder: [] for folder in folders if _STORE_NAME.fullmatch(folder.name)}


def describe_stores(stores: Mapping[Path, Sequence[str]]) -> str:
    """Return a table of the caches in these folders, with their sizes and tasks."""
    rows = [["Entries", "MB", "Folder", "Holds", "Tasks"]]
    for folder, tasks in stores.items():
        count = count_entries(folder) if (folder / TABLE).exists() else 0
        about = (folder / ABOUT).read_text("utf-8", "replace") if (folder / ABOUT).exists() else ""
        size = f"{_size(folder) / 1e6:,.1f}"
        rows.append([f"{count:,}", size, str(folder), about.partition("\n")[0], ", ".join(tasks)])
    return format_table(rows, ">><<<") if stores else "There are no media caches."


def clear_stores(stores: Mapping[Path, Sequence[str]]) -> str:
    """Delete the caches in these folders, and return a line that says so.

    Other files there are kept. A run that has a cache open goes on with it.
    """
    folders = [folder for folder in stores if folder.is_dir()]
    freed = sum(map(_size, folders))
    for folder in folders:
        try:
            for name in (TABLE, ENTRIES, ABOUT):
                (folder / name).unlink(missing_ok=True)
            if not any(folder.iterdir()):
                folder.rmdir()
        except OSError as error:
            raise ResourceError(f"cannot clear {folder}: {error.strerror}. Check whose it is.") from error
    return f"Cleared {len(folders)} cache(s), {freed / 1e6:,.1f} MB."


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in (folder / ENTRIES, folder / TABLE) if path.exists())

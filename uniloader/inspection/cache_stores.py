"""Listing and clearing the media caches of this machine."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from uniloader.config import CfgNode
from uniloader.inspection.text_table import text_table
from uniloader.io.caches.base import media_folder
from uniloader.io.caches.store import ABOUT, ENTRIES, TABLE, count_entries
from uniloader.loader.assembly import build_cache
from uniloader.loader.run_setup import TaskSetup, prepare_process
from uniloader.utils.errors import ConfigError, ResourceError, suggest

_STORE_NAME = re.compile(r"\w+-\d+-[0-9a-f]{12}")


def chosen_tasks(cfg: CfgNode, names: Sequence[str]) -> list[str]:
    """Those that `--task` names, or else all."""
    for name in names:
        if name not in cfg.TASKS:
            raise ConfigError(f"--task: the config has no task {name}. {suggest(name, cfg.TASKS)}")
    return list(dict.fromkeys(names or cfg.TASKS))


def stores_of_tasks(cfg: CfgNode, tasks: Sequence[str]) -> dict[Path, list[str]]:
    """The folder of each of these tasks' caches, which need not exist yet, and the tasks that use it."""
    stores: dict[Path, list[str]] = {}
    for name in chosen_tasks(cfg, tasks):
        if (cache := build_cache(TaskSetup(cfg, name))) is not None:
            stores.setdefault(cache.store.folder, []).append(name)
    return stores


def all_stores(cfg: CfgNode) -> dict[Path, list[str]]:
    """Whatever lies in `CACHE_DIR`."""
    prepare_process(cfg)
    return {folder: [] for folder in sorted(media_folder().glob("*")) if _STORE_NAME.fullmatch(folder.name)}


def describe_stores(stores: Mapping[Path, Sequence[str]]) -> str:
    rows = [["Entries", "MB", "Folder", "Holds", "Tasks"]]
    for folder, tasks in stores.items():
        count = count_entries(folder) if (folder / TABLE).exists() else 0
        about = (folder / ABOUT).read_text("utf-8", "replace") if (folder / ABOUT).exists() else ""
        size = f"{_size(folder) / 1e6:,.1f}"
        rows.append([f"{count:,}", size, str(folder), about.partition("\n")[0], ", ".join(tasks)])
    return text_table(rows, ">><<<") if stores else "There are no media caches."


def clear_stores(stores: Mapping[Path, Sequence[str]]) -> str:
    """Only a store's own files go. A run that has them open goes on with them."""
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

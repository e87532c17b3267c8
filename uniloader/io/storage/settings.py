"""The settings that all reading in a process shares. A loader applies them, also in its workers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uniloader.config import CfgNode, get_cfg
from uniloader.config.defaults import default_cache_dir
from uniloader.utils import paths
from uniloader.utils.errors import ConfigError


@dataclass(frozen=True)
class StorageSettings:
    """A config's `STORAGE` section."""

    patience: float
    concurrency: int
    profiles: Mapping[str, Mapping[str, Any]] = field(repr=False)


def _storage_settings(section: CfgNode) -> StorageSettings:
    if section.PATIENCE < 0:
        raise ConfigError(f"{section.place('PATIENCE')}: give a number of seconds, 0 or more.")
    if section.CONCURRENCY < 1:
        raise ConfigError(f"{section.place('CONCURRENCY')}: give 1 or more.")
    profiles = section.PROFILES.without_nulls().to_dict()
    for name, options in profiles.items():
        if not isinstance(options, Mapping):
            raise ConfigError(
                f"{section.PROFILES.place(name)}: a profile is a mapping, such as {{ENDPOINT_URL: ...}}."
            )
    return StorageSettings(section.PATIENCE, section.CONCURRENCY, profiles)


_cache_dir: str | None = None
_storage = _storage_settings(get_cfg().STORAGE)


def apply_settings(cfg: CfgNode) -> None:
    global _cache_dir, _storage
    _cache_dir = paths.absolute(cfg.CACHE_DIR)
    applied = _storage_settings(cfg.STORAGE)
    # Loaders of an earlier config may still be reading through its profiles.
    profiles = {**_storage.profiles, **applied.profiles}
    _storage = StorageSettings(applied.patience, applied.concurrency, profiles)


def cache_dir() -> Path:
    return Path(_cache_dir or paths.absolute(default_cache_dir()))


def storage_settings() -> StorageSettings:
    """A new object after each `apply_settings`, so that what was remembered of stores can be dropped."""
    return _storage

"""The settings that all reading in a process shares. A loader applies them, also in its workers."""

from pathlib import Path

from uniloader.config import CfgNode
from uniloader.config.defaults import default_cache_dir
from uniloader.utils import paths

_cache_dir: str | None = None


def apply_settings(cfg: CfgNode) -> None:
    global _cache_dir
    _cache_dir = paths.absolute(cfg.CACHE_DIR)


def cache_dir() -> Path:
    return Path(_cache_dir or paths.absolute(default_cache_dir()))

"""Options that hold either a hub name or a path."""

import os

from uniloader.config.node import CfgNode
from uniloader.utils import paths


def hub_name_or_path(cfg: CfgNode, value: str) -> str:
    """The absolute path of `value` if it exists under `DATA_ROOT` or here; else `value`, as a hub name."""
    if not value:
        return value
    return next((path for path in (cfg.resolve(value), paths.absolute(value)) if os.path.exists(path)), value)

"""One YAML file in, one repeatable multi-task stream of vision-language batches out."""

import sys
from typing import TYPE_CHECKING, Any

from uniloader.config import (
    CACHES,
    DATASETS,
    EVALUATORS,
    HEADS,
    HOOKS,
    MIXERS,
    MODELS,
    PROCESSORS,
    SAMPLERS,
    TASKS,
    TOKENIZERS,
    TRANSFORMS,
    BuildContext,
    CfgNode,
    add_config,
    configurable,
    get_cfg,
)
from uniloader.moved import MovedModules
from uniloader.structures import MediaRef, Metadata, Record, Sample
from uniloader.utils.errors import ConfigError, DataError

# First, or an old path below a moved package would run its file a second time.
sys.meta_path.insert(0, MovedModules())

if TYPE_CHECKING:
    from uniloader.loader import MetaLoader, build_test_loader, build_train_loader
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from uniloader import loader  # only now, as it imports torch

        return getattr(loader, name)


__all__ = [
    "CACHES",
    "DATASETS",
    "EVALUATORS",
    "HEADS",
    "HOOKS",
    "MIXERS",
    "MODELS",
    "PROCESSORS",
    "SAMPLERS",
    "TASKS",
    "TOKENIZERS",
    "TRANSFORMS",
    "BuildContext",
    "CfgNode",
    "ConfigError",
    "DataError",
    "MediaRef",
    "MetaLoader",
    "Metadata",
    "Record",
    "Sample",
    "add_config",
    "build_test_loader",
    "build_train_loader",
    "configurable",
    "get_cfg",
]

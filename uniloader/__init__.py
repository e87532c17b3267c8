"""One YAML file in, one repeatable multi-task stream of vision-language batches out."""

from typing import TYPE_CHECKING

from uniloader.config import (
    CACHES,
    DATASETS,
    EVALUATORS,
    HEADS,
    MIXERS,
    MODELS,
    SAMPLERS,
    TASKS,
    TOKENIZERS,
    TRANSFORMS,
    CfgNode,
    configurable,
    get_cfg,
)
from uniloader.structures import MediaRef, Metadata, Record, Sample
from uniloader.utils.errors import ConfigError, DataError
from uniloader.utils.lazy import lazy_names

if TYPE_CHECKING:
    from uniloader.loader import MetaLoader, build_test_loader, build_train_loader
else:  # these import torch
    __getattr__ = lazy_names(
        __name__, {"uniloader.loader": ["MetaLoader", "build_test_loader", "build_train_loader"]}
    )

__all__ = [
    "CACHES",
    "DATASETS",
    "EVALUATORS",
    "HEADS",
    "MIXERS",
    "MODELS",
    "SAMPLERS",
    "TASKS",
    "TOKENIZERS",
    "TRANSFORMS",
    "CfgNode",
    "ConfigError",
    "DataError",
    "MediaRef",
    "MetaLoader",
    "Metadata",
    "Record",
    "Sample",
    "build_test_loader",
    "build_train_loader",
    "configurable",
    "get_cfg",
]

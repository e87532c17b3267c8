"""The config tree, the registries, and building components from both."""

from uniloader.config.added_keys import add_config
from uniloader.config.components import BuildContext, DataPath, DataPaths, configurable, plain_arguments
from uniloader.config.defaults import get_cfg
from uniloader.config.node import CfgNode
from uniloader.config.registry import (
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
    Registry,
)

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
    "DataPath",
    "DataPaths",
    "Registry",
    "add_config",
    "configurable",
    "get_cfg",
    "plain_arguments",
]

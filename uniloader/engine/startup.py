"""What a run does before it builds anything."""

import argparse
import json
import logging
import os
from pathlib import Path

from uniloader.config import CfgNode
from uniloader.config.tasks import task_config
from uniloader.datasets.base import metadata_of
from uniloader.datasets.wrappers.exclusion import exclusion_files
from uniloader.engine.distributed.random_state import seed_all
from uniloader.engine.reporting.terminal import setup_logger
from uniloader.loader.run_setup import prepare_process
from uniloader.structures import Dataset
from uniloader.utils import comm, paths
from uniloader.utils.atomic import write_text
from uniloader.utils.errors import ConfigError

logger = logging.getLogger(__name__)

_VOCABULARY_VERSION = 1


def output_dir(cfg: CfgNode) -> Path:
    return Path(paths.absolute(cfg.OUTPUT_DIR))


def task_folder_name(name: str) -> str:
    """A task's or split's name, made safe to be a file's."""
    return "".join(c if c.isalnum() or c in "-_+ " else f"%{ord(c):02X}" for c in name)


def default_setup(cfg: CfgNode, args: argparse.Namespace | None = None) -> None:
    """Run `IMPORTS`, start the log, seed the generators, and write `OUTPUT_DIR/config.yaml`."""
    prepare_process(cfg)
    if not cfg.TASKS:
        raise ConfigError(f"{cfg.place('TASKS')}: the config has no task. Add one, with a TYPE and data.")
    for name in cfg.TASKS:
        task_config(cfg, name)
    dumped = output_dir(cfg) / "config.yaml"
    try:
        dumped.parent.mkdir(parents=True, exist_ok=True)
        # Evaluating a run must not replace the record of how it was trained.
        if comm.is_main_process() and not (getattr(args, "eval_only", False) and dumped.exists()):
            write_text(dumped, portable(cfg).dump())
    except OSError as error:
        raise ConfigError(
            f"{cfg.place('OUTPUT_DIR')}: cannot write there ({error}). Choose another."
        ) from error
    setup_logger(dumped.parent, comm.get_rank())
    seed_all(cfg.SEED, "rank", comm.get_rank())
    logger.info("%d rank(s), writing to %s", comm.get_world_size(), dumped.parent)


def portable(cfg: CfgNode) -> CfgNode:
    """A copy that means the same from any working directory."""
    cfg = cfg.clone()
    cfg.defrost()
    for key in ("DATA_ROOT", "CACHE_DIR", "OUTPUT_DIR"):
        cfg[key] = paths.absolute(cfg[key])
    cfg.IMPORTS = [paths.absolute(name) if name.endswith(".py") else name for name in cfg.IMPORTS]
    cfg.EXCLUDE = exclusion_files(cfg) or None
    if cfg.MODEL.get("WEIGHTS"):
        cfg.MODEL.WEIGHTS = paths.absolute(cfg.MODEL.WEIGHTS)
    tokenizers = [holder.get("TOKENIZER") for holder in (cfg, cfg.TASK_DEFAULTS, *cfg.TASKS.values())]
    for node, key in [(cfg.MODEL, "TEXT_ENCODER"), *((tokenizer, "PATH") for tokenizer in tokenizers)]:
        value = node.get(key) if isinstance(node, CfgNode) else None
        if isinstance(value, str) and os.path.exists(value) and not os.path.exists(cfg.resolve(value)):
            node[key] = paths.absolute(value)
    return cfg


def save_vocabulary(cfg: CfgNode, task: str, dataset: Dataset) -> None:
    """Keep the names of a task's label ids with the run, where a dataset's VOCABULARY can find them."""
    metadata = metadata_of(dataset)
    names = {
        key: list(getattr(metadata, key)) for key in ("class_names", "predicate_names", "attribute_names")
    }
    if any(names.values()):
        path = output_dir(cfg) / "vocabulary" / f"{task_folder_name(task)}.json"
        write_text(path, json.dumps({"version": _VOCABULARY_VERSION, **names}, indent=1) + "\n")

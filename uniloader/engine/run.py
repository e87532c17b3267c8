"""A whole run, from a config or from the command line's arguments."""

import argparse
import logging
import os

from uniloader.config import CfgNode
from uniloader.config.arguments import config_from_arguments
from uniloader.config.components import located
from uniloader.engine.checkpoint.checkpointer import Checkpointer
from uniloader.engine.reporting.terminal import Results, show_results
from uniloader.engine.scoring import all_test_sets
from uniloader.engine.startup import default_setup, output_dir
from uniloader.engine.trainer import DefaultTrainer
from uniloader.utils import comm, paths
from uniloader.utils.errors import ConfigError

logger = logging.getLogger(__name__)


def run_config(cfg: CfgNode, resume: bool = False, eval_only: bool = False) -> Results:
    """Train and evaluate on the ranks that exist already, and return the results."""
    default_setup(cfg, argparse.Namespace(eval_only=eval_only))
    if eval_only:
        return _evaluate(cfg, resume)
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume)
    return trainer.train()


def run_arguments(args: argparse.Namespace) -> None:
    """One rank's part of `uniloader train`."""
    # A launcher that restarts a job repeats its first command line, which may lack --resume.
    restarts = (os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    resume = args.resume or (any(map(int, restarts)) and not args.eval_only)
    run_config(config_from_arguments(args), resume, args.eval_only)


def _evaluate(cfg: CfgNode, resume: bool) -> Results:
    if not all_test_sets(cfg):
        raise ConfigError(
            f"{cfg.place('TASKS')}: no task has a test set. Add one, as in TEST: {{val: my_data}}."
        )
    model = DefaultTrainer.build_parallel_model(cfg)
    checkpointer = Checkpointer(model, str(output_dir(cfg)), tasks=cfg.TASKS)
    weights = cfg.MODEL.get("WEIGHTS")
    if checkpointer.has_checkpoint() and (resume or not weights):
        checkpointer.load(checkpointer.get_checkpoint_file())
    elif weights:
        with located(cfg.MODEL.place("WEIGHTS")):
            checkpointer.load(paths.absolute(weights), checkpointables=[])
    else:
        logger.warning("There is no MODEL.WEIGHTS and no checkpoint in OUTPUT_DIR: the model is untrained.")
    results = DefaultTrainer.test(cfg, model)
    if comm.is_main_process():
        show_results(results)
    return results

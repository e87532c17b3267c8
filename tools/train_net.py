#!/usr/bin/env python
"""Train and evaluate a model on the tasks of a config.

As it stands it does what `uniloader train` does. Copy it into your project, and edit it.
"""

import argparse
import sys
from collections.abc import Mapping

from uniloader import CfgNode, get_cfg
from uniloader.cli import exit_status
from uniloader.engine import (
    DefaultTrainer,
    collective_timeout,
    default_argument_parser,
    evaluate_only,
    launch,
    prepare_run,
)


class Trainer(DefaultTrainer):
    """Override `build_model`, `build_evaluator`, `build_optimizer` or any other `build_` method here."""


def setup(args: argparse.Namespace) -> CfgNode:
    """Make the config, and prepare OUTPUT_DIR."""
    cfg = get_cfg()
    # Add keys of your own here,
    if args.config_file:
        cfg.merge_from_file(args.config_file)
    # and set live objects here, as in `cfg.TASKS.caption.TRAIN = my_dataset`.
    cfg.merge_from_list(args.opts)
    cfg.freeze()
    return prepare_run(cfg, args)


def main(args: argparse.Namespace) -> Mapping:
    """Do one rank's part of the run, and return the results."""
    cfg = setup(args)
    if args.eval_only:
        return evaluate_only(Trainer, cfg, args.resume)
    trainer = Trainer(cfg)
    trainer.resume_or_load(args.resume)
    return trainer.train()


def invoke_main() -> None:
    """Read the command line, and run `main` on every rank."""
    args = default_argument_parser().parse_intermixed_args()
    timeout = collective_timeout(args)  # from the file and the overrides: `setup` has yet to run
    launch(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args,), timeout)


if __name__ == "__main__":
    sys.exit(exit_status(invoke_main))

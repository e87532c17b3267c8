"""Train and evaluate a model on the tasks of a config."""

import argparse

from uniloader.config.arguments import (
    add_config_arguments,
    add_run_arguments,
    collective_timeout,
    load_config,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `uniloader train` to its parser."""
    add_config_arguments(parser)
    add_run_arguments(parser)


def run(args: argparse.Namespace) -> None:
    """Start the ranks, and train or evaluate on each."""
    load_config(args.config_file, args.opts)  # a mistake shows at once, before torch has loaded
    timeout = collective_timeout(args)

    from uniloader.engine.launch import launch
    from uniloader.engine.run import run_arguments

    launch(
        run_arguments, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, (args,), timeout
    )

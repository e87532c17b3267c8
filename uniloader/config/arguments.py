"""The command line's way of naming a config, and a run's flags. Nothing here imports torch."""

import argparse

from uniloader.config.defaults import get_cfg
from uniloader.config.node import CfgNode


def add_config_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Add `--config-file` and the trailing overrides to `parser`."""
    parser.add_argument(
        "--config-file", default="", required=required, metavar="FILE", help="the YAML config"
    )
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="overrides, also as KEY=VALUE")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that resume, evaluate and launch a run to `parser`."""
    add = parser.add_argument
    add("--resume", action="store_true", help="go on from the last checkpoint in OUTPUT_DIR, if there is one")
    add("--eval-only", action="store_true", help="score MODEL.WEIGHTS, or else the last checkpoint")
    add(
        "--num-gpus",
        type=int,
        default=1,
        metavar="N",
        help="ranks per machine; without GPUs they use the CPU",
    )
    add("--num-machines", type=int, default=1, metavar="N")
    add("--machine-rank", type=int, default=0, metavar="N", help="this machine's number, from 0")
    add("--dist-url", default="auto", metavar="URL", help="tcp://FIRST_HOST:PORT, for several machines")


def default_argument_parser(epilog: str | None = None) -> argparse.ArgumentParser:
    """The flags of `uniloader train`, for a training script of your own."""
    parser = argparse.ArgumentParser(epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_config_arguments(parser, required=False)
    add_run_arguments(parser)
    return parser


def config_from_arguments(args: argparse.Namespace) -> CfgNode:
    """The defaults, then the file, then the overrides; frozen."""
    cfg = get_cfg()
    cfg.merge_from_file(args.config_file)
    cfg.merge_from_list(args.opts)
    cfg.freeze()
    return cfg

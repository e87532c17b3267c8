"""Draw scenes of coloured shapes, and train one model on four tasks with them. Nothing is downloaded."""

import argparse

from uniloader.config.arguments import load_config
from uniloader.utils.errors import ConfigError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `uniloader demo` to its parser."""
    add = parser.add_argument
    add("--output", default="output/demo", metavar="FOLDER", help="for all its files; default: %(default)s")
    add("opts", nargs="*", metavar="KEY VALUE", help="overrides, also as KEY=VALUE")


def run(args: argparse.Namespace) -> None:
    """Draw the data, train on it, and draw a sheet of generated captions."""
    from uniloader.demo import write_demo
    from uniloader.demo.sheet import draw_caption_sheet
    from uniloader.engine import run_config

    print(printable(f"Preparing scenes of coloured shapes in {args.output}"), flush=True)
    try:
        config_file = write_demo(args.output)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise ConfigError(f"cannot write the demo ({error}). Choose another --output.") from error
    cfg = load_config(config_file, args.opts)
    sheet = draw_caption_sheet(cfg, run_config(cfg))
    if sheet is not None:
        print(printable(f"Held-out images with their generated captions: {sheet}"))
    print(printable(f"The config, to edit and run again: {config_file}"))

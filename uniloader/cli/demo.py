"""Draw scenes of coloured shapes, and train one model on four tasks with them. Nothing is downloaded."""

import argparse

from uniloader.config import get_cfg
from uniloader.utils.errors import ConfigError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        default="output/demo",
        metavar="FOLDER",
        help="for the data, the config and the run (default: %(default)s)",
    )
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="overrides, also as KEY=VALUE")


def run(args: argparse.Namespace) -> None:
    from uniloader.demo import write_demo
    from uniloader.demo.sheet import draw_caption_sheet
    from uniloader.engine import run_config

    print(printable(f"Preparing scenes of coloured shapes in {args.output}"), flush=True)
    try:
        config = write_demo(args.output)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise ConfigError(f"cannot write the demo ({error}). Choose another --output.") from error
    cfg = get_cfg()
    cfg.merge_from_file(config)
    cfg.merge_from_list(args.opts)
    cfg.freeze()
    sheet = draw_caption_sheet(cfg, run_config(cfg))
    if sheet is not None:
        print(printable(f"Held-out images with their generated captions: {sheet}"))
    print(printable(f"The config, to edit and run again: {config}"))

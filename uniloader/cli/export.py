"""Write a run's model and processor as a folder that from_pretrained loads."""

import argparse
from pathlib import Path

from uniloader.utils.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `uniloader export` to its parser."""
    add = parser.add_argument
    # `args.run` is the command itself.
    add("--run", dest="folder", required=True, metavar="DIR", help="the run's OUTPUT_DIR")
    add("--output", required=True, metavar="FOLDER", help="a new or empty folder")
    add("--merge-lora", action="store_true", help="write the whole model in place of an adapter")
    add("--checkpoint", default="", metavar="NAME", help="such as model_best, or a path; default: the last")
    add(
        "opts", nargs="*", metavar="KEY VALUE", help="overrides, such as MODEL.PATH where the model has moved"
    )


def run(args: argparse.Namespace) -> None:
    """Write the folder, and print what it holds."""
    from uniloader.engine.export import export_model
    from uniloader.engine.restore import config_of_run

    output = Path(args.output).expanduser().absolute()
    written = export_model(config_of_run(args.folder, args.opts, args.checkpoint), output, args.merge_lora)
    print(printable(f"Wrote {written} to {output}"))

"""Images per second at ten million records against ten thousand, and memory and open files over a long run.

The rows of both line files name the COCO images in turn. The long run reads the large file in a fresh
process, with small batches and pre-resized images to save time. It needs 3 GB of disk by default.
"""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any

from contenders import BATCH, listed, uniloader_config
from gauges import Usage, argument_parser, in_fresh_process, spread, take_turn, tree_usage
from image_sets import write_set

from uniloader import build_train_loader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from large_index import IMAGE_NAME, write_rows

FEW_ROWS = 10_000
READINGS = 10


def numbered_set(name: str, data: Path, scratch: Path) -> Path:
    """The set, with links to its images under the names that the rows use."""
    folder = write_set(name, data, scratch)
    for number, image in enumerate(listed(folder)):
        link = folder / (IMAGE_NAME % number)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(image["file_name"])
    return folder


def config(lines: Path, folder: Path, workers: int, batch_size: int = BATCH) -> Any:
    cfg = uniloader_config(folder, workers)
    data = {"NAME": "JsonLinesCaptions", "ANNOTATIONS": str(lines), "IMAGE_ROOT": str(folder)}
    task = {"TRAIN": data, "BATCH_SIZE": batch_size}
    cfg.merge_from_other_cfg({"CACHE_DIR": str(lines.parent / "cache"), "TASKS": {"caption": task}})
    return cfg


def compare_speed(files: dict[int, Path], folder: Path, workers: int, rounds: int, seconds: float) -> None:
    with contextlib.ExitStack() as stack:
        configs = [config(lines, folder, workers) for lines in files.values()]
        loaders = [stack.enter_context(build_train_loader(cfg)) for cfg in configs]
        pairs = [[take_turn(one, workers, seconds)["caption"] for one in loaders] for _ in range(rounds)]
    for rows, rates in zip(files, zip(*pairs, strict=True), strict=True):
        print(f"{rows:>12,} records  {spread(rates)} images/s")
    print(f"Many / few: {spread([many / few for few, many in pairs], '.2f')}; the goal is 0.9 or more")


def watch(steps: int, *setting: Any) -> dict[int, Usage]:
    readings = {}
    with build_train_loader(config(*setting)) as loader:
        for step in range(1, steps + 1):
            next(loader)
            if (steps - step) % max(1, steps // READINGS) == 0:
                readings[step] = tree_usage()
    return readings


def show_readings(readings: dict[int, Usage]) -> None:
    print("\n   Step  Anonymous MB  Shared MB  Mapped files MB  Open files")
    for step, at in readings.items():
        print(f"{step:7,}{at.anonymous:14.1f}{at.shared:11.1f}{at.mapped_files:17.1f}{at.open_files:12}")
    first, last = readings[min(readings)], readings[max(readings)]
    growth = (last.anonymous + last.shared) / (first.anonymous + first.shared)
    print(f"Last / first: memory {growth:.3f}, open files {last.open_files / first.open_files:.3f}")
    print("That leaves out mapped files, such as the index: they are page cache, which the kernel can drop.")


def main() -> None:
    parser = argument_parser(__doc__, seconds=1.2)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--steps", type=int, default=20_000, help="of the long run")
    parser.add_argument("--batch-size", type=int, default=2, help="of the long run")
    args = parser.parse_args()
    if args.rows <= FEW_ROWS:
        parser.error(f"--rows must be above {FEW_ROWS:,}, which it is compared with.")
    with tempfile.TemporaryDirectory() as scratch:
        originals, small = (numbered_set(name, args.data, Path(scratch)) for name in ("COCO", "pre-resized"))
        files = {rows: Path(scratch, f"{rows}.json") for rows in (FEW_ROWS, args.rows)}
        for rows, lines in files.items():
            write_rows(lines, rows, images=len(listed(originals)))
        compare_speed(files, originals, args.workers, args.rounds, args.seconds)
        setting = (files[args.rows], small, args.workers, args.batch_size)
        show_readings(in_fresh_process(watch, args.steps, *setting))


if __name__ == "__main__":
    main()

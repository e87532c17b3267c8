"""Starting at a lab's scale: a thousand named datasets, a long log of bad samples, a huge table and folder.

Each start runs in a new process, whose imports are not timed. Those of a loader end at its first batch. It
needs Linux, and exits with 1 if the named datasets take 5 s or more.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import yaml
from large_index import CaptionLengths

from uniloader import DATASETS, build_train_loader, get_cfg

GOAL_SECONDS = 5
LOG_TASKS = 20


def first_batch(file: Path) -> None:
    cfg = get_cfg()
    cfg.merge_from_file(file)
    with build_train_loader(cfg) as loader:
        next(iter(loader))


def _measured(function: Callable[..., Any], *arguments: Any) -> tuple[float, float, float]:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.perf_counter(), time.process_time()
    function(*arguments)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return time.perf_counter() - started[0], time.process_time() - started[1], growth / 1024


def report(title: str, function: Callable[..., Any], *arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        seconds, cpu, memory = pool.submit(_measured, function, *arguments).result()
    print(f"{title:<62}{seconds:7.2f} s{cpu:7.2f} s of CPU{memory:7,.0f} MiB more at the peak", flush=True)
    return seconds


def write_config(folder: Path, datasets: int, tasks: int) -> Path:
    """The `datasets` are dealt out to the `tasks`."""
    folder.mkdir(exist_ok=True)
    named = {}
    for number in range(datasets):
        rows = (json.dumps({"image": f"{number}-{row}.jpg", "caption": "a dog"}) for row in range(8))
        (folder / f"{number}.jsonl").write_text("\n".join(rows))
        named[f"set{number}"] = {
            "NAME": "JsonLinesCaptions",
            "ANNOTATIONS": f"{number}.jsonl",
            "IMAGE_ROOT": ".",
        }
    config = {
        "DATA_ROOT": str(folder),
        "OUTPUT_DIR": str(folder),
        "DATASETS": named,
        "TASK_DEFAULTS": {"TYPE": CaptionLengths.__name__, "BATCH_SIZE": 4, "TRANSFORMS": []},
        "TASKS": {f"task{number}": {"TRAIN": list(named)[number::tasks]} for number in range(tasks)},
    }
    (file := folder / "config.yaml").write_text(yaml.safe_dump(config))
    return file


def named_datasets(folder: Path, count: int) -> bool:
    slowest = 0.0
    for tasks, how in ((1, "in one task"), (count, "with a task each")):
        file = write_config(folder / f"named-{tasks}", count, tasks)
        for state in ("cold", "warm"):
            slowest = max(slowest, report(f"{count:,} named datasets {how}, {state}", first_batch, file))
    return slowest < GOAL_SECONDS


def long_log(folder: Path, lines: int) -> None:
    file = write_config(folder / "log", LOG_TASKS, LOG_TASKS)
    report(f"{LOG_TASKS} tasks, cold", first_batch, file)
    entry = {
        "version": 1,
        "step": 7,
        "rank": 0,
        "key": "a.jpg",
        "data": "0" * 16,
        "error": "x" * 80,
        "blamed": False,
    }
    with open(file.with_name("bad_samples.jsonl"), "w") as log:
        log.writelines(
            json.dumps({**entry, "task": f"task{n % LOG_TASKS}", "index": n}) + "\n" for n in range(lines)
        )
    report(f"{LOG_TASKS} tasks and {lines:,} logged bad samples", first_batch, file)


def large_table(folder: Path, rows: int) -> None:
    for suffix, separator in (("csv", ","), ("tsv", "\t")):
        with open(path := folder / f"captions.{suffix}", "w") as file:
            file.write(f"image{separator}caption\n")
            caption = "photo %d of a café by the sea seen at dusk"
            file.writelines(f"images/{row:09d}.jpg{separator}{caption % row}\n" for row in range(rows))
        report(
            f"A .{suffix} of {rows:,} captions, cold", DATASETS.get("TableCaptions"), str(path), str(folder)
        )
        path.unlink()


def large_folder(folder: Path, files: int) -> None:
    for number in range(files):
        (path := folder / "images" / f"class{number % 200}" / f"{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.touch()
    for state in ("cold", "warm"):
        report(
            f"An ImageFolder of {files:,} files, {state}", DATASETS.get("ImageFolder"), str(folder / "images")
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=1000, help="0 leaves a part out, as for the others")
    parser.add_argument("--log-lines", type=int, default=200_000)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--files", type=int, default=200_000)
    args = parser.parse_args()
    DATASETS.get("ImageFolder")  # imports the formats
    pa.array([0])  # and whatever PyArrow imports at its first use
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["UNILOADER_CACHE"] = Path(name), f"{name}/cache"
        is_met = not args.datasets or named_datasets(folder, args.datasets)
        for part, size in ((long_log, args.log_lines), (large_table, args.rows), (large_folder, args.files)):
            if size:
                part(folder, size)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())

"""How busy the loader keeps many workers when some batches, or all, are large for DATALOADER.PREFETCH_MB.

    python benchmarks/many_workers.py

The dataset sleeps for each record in place of decoding it, so 16 workers need no 16 cores. What they could
deliver follows from the sleep of the delivered batches. The time runs from the second batch on, and so
includes the first batch of the rare task, whose size and time nobody knows.
"""

import argparse
import os
import tempfile
import time
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table

from uniloader import DATASETS, TASKS, Record, Sample, build_train_loader, get_cfg

BUDGET_MB = 64


class Kind(NamedTuple):
    """The batches of one task."""

    weight: int
    samples: int
    megabytes: float
    seconds: float


SMALL = Kind(49, 8, 0.2, 1.0)
CASES = {
    "small batches alone": [SMALL],
    "1 in 50 is huge": [SMALL, Kind(1, 8, 20, 1.0)],
    "1 in 50 is huge and 8 times as slow": [SMALL, Kind(1, 8, 20, 8.0)],
    "the same, of a single sample": [SMALL, Kind(1, 1, 20, 8.0)],
    "only huge ones; the budget holds 3": [Kind(1, 32, 20, 4.0)],
    "only huge ones; the budget holds 1": [Kind(1, 32, 40, 8.0)],
}


@DATASETS.register()
class Sleeping:
    """Each record has the same image, and takes `seconds` to read once the file `started` exists."""

    def __init__(self, side: int, seconds: float, started: str) -> None:
        self.image, self.seconds, self.started = np.ones((side, side, 3), np.uint8), seconds, started

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> Record:
        if os.path.exists(self.started):
            time.sleep(self.seconds)
        return Record(key=str(index), image=self.image)


@TASKS.register()
class OnlyImages:
    """Adds nothing to the batch."""

    requires = ("image",)

    def encode(self, sample: Sample, rng: np.random.Generator) -> dict:
        return {}

    def collate(self, items: list[dict]) -> dict:
        return {}


def shared_megabytes() -> float:
    """Of this process's slots. It is 0 outside Linux."""
    files = {}
    for entry in os.scandir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        if os.path.exists(entry) and "memfd:uniloader" in os.readlink(entry):
            files[entry.stat().st_ino] = entry.stat().st_size
    return sum(files.values()) / 2**20


def measure(kinds: list[Kind], workers: int, seconds: float, folder: str) -> tuple[float, ...]:
    """Return the batches a second, their share of what is possible, the peak memory and the first's time."""
    cfg, started = get_cfg(), os.path.join(folder, "started")
    cfg.OUTPUT_DIR, cfg.DATALOADER.NUM_WORKERS, cfg.DATALOADER.PREFETCH_MB = folder, workers, BUDGET_MB
    cfg.TASKS = {}
    for number, kind in enumerate(kinds):
        side = int((kind.megabytes * 2**20 / kind.samples / 3) ** 0.5)
        data = {"NAME": "Sleeping", "SIDE": side, "SECONDS": kind.seconds / kind.samples, "STARTED": started}
        entry = {"TYPE": "OnlyImages", "TRAIN": data, "WEIGHT": kind.weight, "BATCH_SIZE": kind.samples}
        cfg.merge_from_other_cfg({"TASKS": {f"t{number}": {**entry, "TRANSFORMS": []}}})
    with build_train_loader(cfg) as loader:
        open(started, "w").close()
        asked = time.perf_counter()
        next(loader)
        start, batches, slept, peak = time.perf_counter(), 0, 0.0, 0.0
        while (elapsed := time.perf_counter() - start) < seconds:
            batches, slept = batches + 1, slept + kinds[int(next(loader)[0][1:])].seconds
            peak = max(peak, shared_megabytes())
    return batches / elapsed, slept / workers / elapsed, peak, start - asked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=60, help="for each case")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="by their number")
    args = parser.parse_args()
    columns = "Batches a second", f"Of what {args.workers} could", f"Peak of {BUDGET_MB} MB", "First batch"
    table = Table("Case", *columns)
    for name, kinds in (list(CASES.items())[number] for number in args.cases):
        with tempfile.TemporaryDirectory() as folder:
            rate, share, peak, first = measure(kinds, args.workers, args.seconds, folder)
        table.add_row(name, f"{rate:.1f}", f"{share:.0%}", f"{peak:.0f} MB", f"{first:.1f} s")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()

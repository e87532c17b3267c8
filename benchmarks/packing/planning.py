"""Time and memory of planning rows for millions of known lengths, which are drawn from real ones.

python benchmarks/packing/planning.py --data FOLDER

Each plan is made in a new process. It needs Linux.
"""

import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mixture import (
    PACK,
    UNSPLIT,
    chat_config,
    conversations,
    in_new_process,
    parser_with_data,
    processors,
    stream_of,
    verdict,
    write_dataset,
)
from numpy.typing import NDArray

from uniloader import Record
from uniloader.config.tasks import Pack
from uniloader.loader.schedule.packing import Lengths, planned_rows

LIMIT_SECONDS, LIMIT_MB = 60, 500
BATCH_SIZE = 8


class Unread:
    """A dataset of which planning needs only the sizes."""

    def __init__(self, records: int, shards: int) -> None:
        self._records, self._shards = records, shards

    def __len__(self) -> int:
        return self._records

    def __getitem__(self, index: int) -> Record:
        raise AssertionError("planning reads no record")

    def shard_sizes(self) -> NDArray[np.int64] | None:
        bounds = np.arange(self._shards + 1) * self._records // self._shards
        return np.diff(bounds) if self._shards > 1 else None


class Cost(NamedTuple):
    seconds: float
    mb_before: float
    peak_mb: float
    plan: str


def status_mb(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def plan_cost(real: Lengths, records: int, shards: int) -> Cost:
    drawn, rng = np.empty((2, records), np.int32), np.random.default_rng(0)
    for part in np.array_split(drawn, 100, axis=1):  # in parts, or the drawing would set the peak
        chosen = rng.integers(len(real.tokens), size=part.shape[1])
        part[:] = real.tokens[chosen], real.images[chosen]
    pack = Pack(PACK["MAX_TOKENS"], PACK["MAX_IMAGES"])
    before, start = status_mb("VmRSS"), time.perf_counter()
    plan, _ = planned_rows(Unread(records, shards), Lengths(*drawn, ()), pack, BATCH_SIZE)
    return Cost(time.perf_counter() - start, before, status_mb("VmHWM"), str(plan))


def main() -> int:
    parser = parser_with_data(__doc__)
    parser.add_argument("--records", type=int, default=10_000_000)
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 10_000])
    parser.add_argument("--processor", choices=processors(Path()), default=UNSPLIT)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        dataset = write_dataset(Path(scratch, "mixture.jsonl"), conversations(args.data), args.data)
        cfg = chat_config(Path(scratch), dataset, processors(args.data)[args.processor], PACK=PACK)
        real = stream_of(cfg).lengths
    print(f"{args.records:,} lengths of {args.processor}. The peak in all includes them, and the imports.")
    print("shards  seconds  MB added  MB in all  plan")
    is_met = True
    for shards in args.shards:
        cost = in_new_process(plan_cost, real, args.records, shards)
        added = cost.peak_mb - cost.mb_before
        print(f"{shards:6,}  {cost.seconds:7.1f}  {added:8.0f}  {cost.peak_mb:9.0f}  {cost.plan}")
        is_met &= cost.seconds < LIMIT_SECONDS and added < LIMIT_MB
    return verdict(f"Limits {LIMIT_SECONDS} s and {LIMIT_MB} MB added", is_met)


if __name__ == "__main__":
    sys.exit(main())

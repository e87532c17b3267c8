"""Indexing many shards: the cost of one more, the gain of a second core, a kill, and the requests to a store.

Each start builds a task's dataset in a new process, whose imports are not timed. Times are medians of
interleaved rounds. The store is the tests' stand-in for S3, on the loopback interface. It needs Linux and
two cores, and exits with 1 if a goal is missed.
"""

import argparse
import io
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tarfile
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from uniloader import DATASETS, get_cfg
from uniloader.loader.run_setup import RunSetup

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.io.storage.mock_stores import Stores

FORK = multiprocessing.get_context("fork")
READERS = {"tar": "WebDataset", "parquet": "ParquetDataset"}


def write_shard(path: Path, samples: int, image_bytes: int = 600) -> None:
    """As img2dataset does, with bytes that only begin like a JPEG."""
    keys = [f"{path.stem}{number:04d}" for number in range(samples)]
    image, captions = b"\xff\xd8\xff" + os.urandom(image_bytes), [f"photo {key} of a café" for key in keys]
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"key": keys, "caption": captions, "jpg": [image] * samples}), path)
        return
    with tarfile.open(path, "w") as tar:
        for key, caption in zip(keys, captions, strict=True):
            about = json.dumps({"key": key, "caption": caption, "status": "success", "width": 256})
            for suffix, data in (("jpg", image), ("json", about.encode()), ("txt", caption.encode())):
                (member := tarfile.TarInfo(f"{key}.{suffix}")).size = len(data)
                tar.addfile(member, io.BytesIO(data))


class Start:
    """A process that builds the dataset on so many `cores`, with as many workers."""

    def __init__(self, data: dict[str, str], cache: Path, cores: int, profiles: Any = None) -> None:
        cfg = get_cfg()
        task = {"TYPE": "Caption", "TRAIN": data}
        storage = {"PROFILES": profiles or {}}
        cfg.merge_from_other_cfg({"CACHE_DIR": str(cache), "TASKS": {"t": task}, "STORAGE": storage})
        cfg.DATALOADER.NUM_WORKERS = cores
        self._seconds = FORK.Value("d", 0)
        self.process = FORK.Process(target=self._run, args=(cfg, cores))
        self.process.start()

    def _run(self, cfg: Any, cores: int) -> None:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        started = time.perf_counter()
        assert len(RunSetup(cfg).task("t").dataset)
        self._seconds.value = time.perf_counter() - started

    def seconds(self) -> float:
        self.process.join()
        if self.process.exitcode:
            raise RuntimeError(f"a start has ended with {self.process.exitcode}")
        return self._seconds.value


def local_starts(folder: Path, kind: str, shards: int, samples: int, rounds: int) -> dict[str, float]:
    (root := folder / kind).mkdir()
    for number in range(shards):
        write_shard(root / f"{number:05d}.{kind}", samples)
    data, cache, times = {"NAME": READERS[kind], "FILES": str(root)}, folder / "cache", defaultdict(list)
    for _ in range(rounds):
        for cores in (1, 2):
            shutil.rmtree(cache, ignore_errors=True)
            times[f"cold on {cores}"].append(Start(data, cache, cores).seconds())
        times["warm"].append(Start(data, cache, 2).seconds())
        write_shard(extra := root / f"{shards:05d}.{kind}", samples)
        times["one more"].append(Start(data, cache, 2).seconds())
        extra.unlink()
        shutil.rmtree(cache)
        killed, half = Start(data, cache, 2), times["cold on 2"][-1] / 2
        time.sleep(half)
        killed.process.kill()
        killed.process.join()
        times["with a kill"].append(half + Start(data, cache, 2).seconds())
    shutil.rmtree(root)
    return {name: statistics.median(own) for name, own in times.items()}


def remote_starts(folder: Path, shards: int, samples: int, image_bytes: int) -> None:
    root = Path(tempfile.mkdtemp(dir=folder))
    for number in range(shards):
        write_shard(root / f"{number:05d}.tar", samples, image_bytes)
    size = sum(path.stat().st_size for path in root.iterdir())
    data = {"NAME": "WebDataset", "FILES": f"s3://bucket/{{00000..{shards - 1:05d}}}.tar"}
    with Stores(root) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("cold", "warm"):
            server.requests.clear()
            server.bytes_sent.clear()
            seconds = Start(data, folder / "cache", 2, server.profiles()).seconds()
            share = sum(server.bytes_sent) / size
            print(
                f"S3, {shards} tars of {samples} images of {image_bytes / 1000:,.0f} kB, {name}: "
                f"{len(server.requests):,} requests, {share:.1%} of the bytes, {seconds:.1f} s"
            )
        server.shutdown()
    shutil.rmtree(root)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=10_000)
    parser.add_argument("--samples", type=int, default=20, help="in each shard")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--formats", nargs="*", choices=list(READERS), default=list(READERS))
    parser.add_argument("--remote-shards", type=int, default=20, help="0 leaves the store out")
    args = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    DATASETS.get("WebDataset")  # imports the formats
    pa.array([0])  # and whatever PyArrow imports at its first use
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for kind in args.formats:
            times = local_starts(Path(folder), kind, args.shards, args.samples, args.rounds)
            listed = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in times.items())
            print(f"{args.shards:,} {kind} shards of {args.samples} samples: {listed}")
            cold = times["cold on 2"]
            for name, value, goal, is_met in (
                (
                    "One more, as a share of the cold start",
                    ratio := times["one more"] / cold,
                    "< 0.2",
                    ratio < 0.2,
                ),
                ("Two cores against one", ratio := times["cold on 1"] / cold, ">= 1.7", ratio >= 1.7),
                (
                    "Share lost to a kill at half-way",
                    ratio := times["with a kill"] / cold - 1,
                    "< 0.1",
                    ratio < 0.1,
                ),
            ):
                print(f"  {name:<42}{value:7.3f}   goal {goal:<8}{'met' if is_met else 'MISSED'}")
                missed |= not is_met
        for samples, image_bytes in (
            ((200, 30_000), (20, 400_000), (5, 3_000_000)) if args.remote_shards else ()
        ):
            remote_starts(Path(folder), args.remote_shards, samples, image_bytes)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

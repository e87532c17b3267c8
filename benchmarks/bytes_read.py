"""The bytes that a rank reads for each byte of images that it uses, with and without `LANES`.

Each rank runs alone, for a whole pass, so that every byte is used once. Local reads are counted by the kernel
(`rchar` in /proc/PID/io, over all workers, with their indexes and imports), and remote ones by a web server
on this machine. What is read before the first step, and what is fetched ahead for the next pass, counts too.
It needs Linux.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import os
import re
import tarfile
import tempfile
import threading
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from uniloader import TASKS, Record, build_train_loader, get_cfg
from uniloader.datasets import ArrowChunks

FORMATS = {"Parquet": "ParquetDataset", "tar": "WebDataset", "Arrow chunks": "ArrowChunks"}
GOAL = 2


@TASKS.register()
class Images:
    requires = ("image",)

    def encode(self, sample: Any, rng: Any) -> None:
        return None

    def collate(self, items: Any) -> dict[str, Any]:
        return {}


def write(kind: str, folder: Path, images: Sequence[bytes], rows: int, group: int) -> list[str]:
    """Files of `rows` records, whose keys are their numbers. Parquet has eight groups in a file."""
    # Each differs from all others, behind its end, or Parquet would store it once.
    records = (
        Record(key=str(row), captions=["a picture"], image=images[row % len(images)] + b"%8d" % row)
        for row in range(rows)
    )
    if kind == "Arrow chunks":
        return [Path(file).name for file in ArrowChunks.write(records, folder, group)]
    names = []
    while part := list(itertools.islice(records, 8 * group)):
        names.append(f"{len(names):04d}.{kind.lower()}")
        if kind == "Parquet":
            table = pa.Table.from_pylist(
                [{"key": r.key, "text": r.captions[0], "jpg": r.image} for r in part]
            )
            pq.write_table(table, folder / names[-1], row_group_size=group)
            continue
        with tarfile.open(folder / names[-1], "w") as tar:
            for record, (suffix, is_image) in itertools.product(part, [("jpg", True), ("txt", False)]):
                content = record.image if is_image else record.captions[0].encode()
                member = tarfile.TarInfo(f"{record.key}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return names


@contextlib.contextmanager
def counting_server(folder: Path) -> Iterator[tuple[str, list[int]]]:
    """The URL of `folder`, and a list that gets the length of each answer."""
    sent: list[int] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            path, span = folder / self.path[1:], re.findall(r"\d+", self.headers.get("Range", ""))
            if not path.is_file():
                self.send_error(404)
                return
            size = path.stat().st_size
            start, end = (int(span[0]), min(int(span[1]) + 1, size)) if span else (0, size)
            self.send_response(206 if span else 200)
            self.send_header("Content-Length", str(end - start))
            self.send_header("ETag", '"1"')
            self.end_headers()
            if self.command == "GET":
                sent.append(end - start)
                with path.open("rb") as file, contextlib.suppress(ConnectionError):  # workers are killed
                    self.wfile.write(os.pread(file.fileno(), end - start, start))

        do_HEAD = do_GET

        def log_message(self, *arguments: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()


def config(kind: str, files: list[str], scratch: Path, batch_size: int, workers: int, lanes: int) -> Any:
    task = {
        "TYPE": "Images",
        "TRAIN": {"NAME": FORMATS[kind], "FILES": files},
        "SAMPLER": {"NAME": "ShardShuffleSampler", **({"LANES": lanes} if lanes > 1 else {})},
        "TRANSFORMS": [{"NAME": "RandomResizedCrop", "SIZE": 16}],
        "BATCH_SIZE": batch_size,
    }
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {
            "OUTPUT_DIR": str(scratch / "output"),
            "CACHE_DIR": str(scratch / "cache"),
            "TASKS": {"images": task},
            "DATALOADER": {"NUM_WORKERS": workers},
        }
    )
    return cfg


def of_workers(file: str, counter: str) -> int:
    texts = (Path(f"/proc/{child.pid}/{file}").read_text() for child in multiprocessing.active_children())
    return sum(int(re.findall(rf"^{counter}:\s+(\d+)", text, re.MULTILINE)[0]) for text in texts)


def one_pass(cfg: Any, rank: int, ranks: int, sent: list[int] | None) -> tuple[int, list[int]]:
    """The bytes that a rank has read, and the rows that it has used."""
    with build_train_loader(cfg, rank, ranks) as loader:
        if sent is not None:
            sent.clear()  # of the index, which is built once for all ranks and runs
        batches = itertools.islice(loader, loader.steps_for_passes("images", 1))
        rows = [int(key) for _, batch in batches for key in batch["keys"]]
        return of_workers("io", "rchar") if sent is None else sum(sent), rows


def main() -> None:
    parser, data = argparse.ArgumentParser(description=__doc__), os.environ.get("UNILOADER_REAL_DATA")
    add = parser.add_argument
    add("--data", type=Path, default=data, required=data is None, help="has coco-mini/")
    add("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    add("--rows", type=int, default=25_000)
    add("--group", type=int, default=100, help="rows in a row group or chunk")
    add("--batch-size", type=int, default=128)
    add("--ranks", type=int, default=8)
    add("--workers", type=int, default=4)
    add("--measured", type=int, default=2, help="how many of the ranks; the worst is shown")
    args = parser.parse_args()
    images = [path.read_bytes() for path in sorted((args.data / "coco-mini").rglob("*.jpg"))]
    print(f"Bytes read / bytes used, with {args.ranks} ranks of {args.workers} workers")
    print(f"{'':<22}{'no LANES':>10}{f'LANES: {args.ranks}':>10}")
    for kind in args.formats:
        with tempfile.TemporaryDirectory() as scratch, counting_server(Path(scratch)) as (url, sent):
            names = write(kind, Path(scratch), images, args.rows, args.group)
            for place, root, counted in [("local", scratch, None), ("remote", url, sent)]:
                files, worst = [f"{root}/{name}" for name in names], {1: 0.0, args.ranks: 0.0}
                for lanes, rank in itertools.product(worst, range(args.measured)):
                    cfg = config(kind, files, Path(scratch), args.batch_size, args.workers, lanes)
                    read, rows = one_pass(cfg, rank, args.ranks, counted)
                    used = sum(len(images[row % len(images)]) for row in rows)
                    worst[lanes] = max(worst[lanes], read / used)
                verdict = "" if worst[args.ranks] <= GOAL else f"  above the goal of {GOAL}"
                print(
                    f"{f'{kind}, {place}':<22}{worst[1]:>10.2f}{worst[args.ranks]:>10.2f}{verdict}",
                    flush=True,
                )


if __name__ == "__main__":
    main()

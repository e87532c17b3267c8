"""The peak memory of indexing a generated Visual Genome `scene_graphs.json`.

python benchmarks/large_scene_graphs.py --megabytes 1000
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

# About the means of the real file, and a long tail of free-text labels.
OBJECTS, RELATIONS, LABELS = 35, 21, 80_000


def graph(image_id: int, rng: random.Random) -> dict[str, Any]:
    def word(kind: str) -> str:
        return f"{kind} {int(LABELS ** rng.random())}"

    ids = range(image_id * OBJECTS, (image_id + 1) * OBJECTS)
    objects = [
        {"object_id": i, "names": [word("thing")], "synsets": ["thing.n.01"], "attributes": [word("trait")]}
        | {side: rng.randrange(1, 300) for side in "xywh"}
        for i in ids
    ]
    relationships = [
        {"relationship_id": image_id * RELATIONS + i, "predicate": word("NEAR"), "synsets": []}
        | {"subject_id": rng.choice(ids), "object_id": rng.choice(ids)}
        for i in range(RELATIONS)
    ]
    return {"image_id": image_id, "objects": objects, "relationships": relationships}


def write_graphs(path: Path, size: int) -> int:
    rng, count = random.Random(0), 0
    with path.open("wb") as file:
        while not count or file.tell() < size:
            file.write((b"," if count else b"[") + json.dumps(graph(count, rng)).encode())
            count += 1
        file.write(b"]")
    return count


def index(path: Path) -> int:
    from uniloader.datasets.regions.visual_genome_json import VisualGenomeJson

    return len(VisualGenomeJson(str(path)))


def parse_whole(path: Path) -> int:
    return len(json.loads(path.read_bytes()))


def measure(read: Callable[[Path], int], path: Path) -> tuple[int, float, int]:
    """The images read, the seconds taken and the process's peak resident bytes."""
    start = time.perf_counter()
    count = read(path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return count, time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument(
        "--compare", action="store_true", help="also run json.loads, which takes far more memory"
    )
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["UNILOADER_CACHE"] = folder
        path = Path(folder, "scene_graphs.json")
        written, size = write_graphs(path, args.megabytes * 10**6), path.stat().st_size
        print(f"{written} images in {size / 1e6:.0f} MB")
        runs = [("index", index), ("open again", index)] + [("json.loads", parse_whole)] * args.compare
        for name, read in runs:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
                count, seconds, peak = fresh_process.submit(measure, read, path).result()
            if count != written:
                raise SystemExit(f"{name} gave {count} images instead of {written}")
            print(f"{name:10}  {seconds:6.1f} s  peak {peak / 1e6:5.0f} MB, {peak / size:.2f} x the file")


if __name__ == "__main__":
    main()

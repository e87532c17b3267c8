"""What grows with a run's length or its test set, in this checkout against an earlier commit.

    python benchmarks/long_run_costs.py aeb6b34

`mixer` feeds `LossMixer` the losses of a million steps of 20 tasks, and saves the loader's state.
`sgdet` scores as many images as VG150's test set has, each with Scene-Graph-Benchmark's 80 detections, all
their pairs and 50 predicates, and writes the evaluator's files. The two checkouts take turns, and the
times are CPU times. It fails unless they give the same stream, scores and files.
"""

import argparse
import hashlib
import io
import json
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import torch

CHECKOUT = Path(__file__).resolve().parents[1]
TASKS, SAVES = 20, 5
CLASSES, PREDICATES, BATCH = 150, 50, 8


def use(source: Path) -> None:
    torch.set_num_threads(1)
    sys.path.insert(0, str(source))
    import uniloader

    if not Path(uniloader.__file__).is_relative_to(source):
        raise SystemExit(f"{uniloader.__file__} was imported, and not the package in {source}.")


def mix(steps: int) -> tuple[str, dict[str, float]]:
    """A digest of the stream, and what the state and the process then take."""
    from uniloader import MIXERS, MetaLoader

    names, rng, digest = [f"task{number}" for number in range(TASKS)], random.Random(0), hashlib.sha256()
    mixer = MIXERS.get("LossMixer")(dict.fromkeys(names, 1.0))
    loader = MetaLoader({name: range(1000) for name in names}, mixer=mixer)
    memory, started = psutil.Process().memory_info().rss, time.process_time()
    for step in range(steps):
        name, batch = next(loader)
        loader.report_loss(step, name, len(name) + rng.random())
        digest.update(f"{name} {batch}".encode())
    figures = {
        "A step, µs": 1e6 * (time.process_time() - started) / steps,
        "Growth of the process, MB": (psutil.Process().memory_info().rss - memory) / 1e6,
    }
    seconds = []
    for _ in range(SAVES):
        started = time.process_time()
        torch.save(state := loader.state_dict(), io.BytesIO())
        seconds.append(time.process_time() - started)
    figures["Saving the state, ms"] = 1000 * statistics.median(seconds)
    return digest.hexdigest(), figures | {"The state as JSON, MB": len(json.dumps(state)) / 1e6}


def scene(rng: np.random.Generator, detections: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """A prediction that finds most of a target's dozen objects, and some of its relations."""
    corners = rng.uniform(0, 400, (detections, 2))
    boxes = np.hstack([corners, corners + rng.uniform(20, 300, (detections, 2))])
    labels, objects = rng.integers(1, CLASSES + 1, detections), min(12, detections)
    relations = np.array([[*rng.permutation(objects)[:2], rng.zipf(1.5) % PREDICATES + 1] for _ in range(7)])
    target = {"boxes": boxes[:objects], "labels": labels[:objects], "relations": relations}
    pairs = np.argwhere(~np.eye(detections, dtype=bool))
    logits = torch.from_numpy(2 * rng.standard_normal((len(pairs), PREDICATES + 1), dtype=np.float32))
    for first, second, predicate in relations:
        logits[first * (detections - 1) + second - (second > first), predicate] += rng.uniform(0, 10)
    prediction = {
        "boxes": torch.from_numpy(boxes + rng.normal(0, 8, boxes.shape)).float(),
        "labels": torch.from_numpy(labels),
        "scores": torch.from_numpy(-np.sort(-rng.random(detections, dtype=np.float32))),
        "pairs": torch.from_numpy(pairs),
        "predicate_scores": logits.softmax(1),
    }
    return prediction, {name: torch.from_numpy(values) for name, values in target.items()}


def score(seed: int, images: int, detections: int) -> tuple[Any, float]:
    """The scores and a digest of each file, and the seconds inside the evaluator."""
    from uniloader.evaluation import SceneGraphEvaluator

    rng, seconds = np.random.default_rng(seed), 0.0
    with tempfile.TemporaryDirectory() as folder:
        evaluator = SceneGraphEvaluator(folder, task=SimpleNamespace(mode="SGDet"))
        for first in range(0, images, BATCH):
            indices = torch.arange(first, min(first + BATCH, images))
            graphs, targets = zip(*(scene(rng, detections) for _ in indices), strict=True)
            batch = {
                "keys": list(map(str, indices.tolist())),
                "indices": indices,
                "group_ids": indices,
                "is_padding": indices < 0,
                "original_targets": targets,
                "to_original": torch.tensor([[1.0, 1, 0, 0]] * len(indices)),
            }
            started = time.process_time()
            evaluator.process(batch, {"graphs": graphs})
            seconds += time.process_time() - started
        started = time.process_time()
        scores = evaluator.evaluate()
        seconds += time.process_time() - started
        written = {
            name: hashlib.sha256(json.dumps(read(Path(folder, name).read_text())).encode()).hexdigest()
            for name, read in (("scene_graphs.json", json.loads), ("per_predicate.csv", str.splitlines))
        }
    return (scores, written), seconds


def compare_mixers(checkouts: list[ProcessPoolExecutor], args: argparse.Namespace) -> None:
    (digest, then), (own_digest, now) = (pool.submit(mix, args.steps).result() for pool in checkouts)
    if digest != own_digest:
        raise SystemExit("The streams differ.")
    print(f"| LossMixer, {args.steps:,} steps | {args.commit} | Now |\n|---|--:|--:|")
    for name in then:
        print(f"| {name} | {then[name]:,.2f} | {now[name]:,.2f} |")


def compare_scoring(checkouts: list[ProcessPoolExecutor], args: argparse.Namespace) -> None:
    rounds, images = [], args.images // args.rounds
    for seed in range(args.rounds):
        (result, then), (own_result, now) = (
            pool.submit(score, seed, images, args.detections).result() for pool in checkouts
        )
        if result != own_result:
            raise SystemExit(f"The scores or the files differ:\n{result}\n{own_result}")
        rounds.append((then, now))
    then, now = (1000 * statistics.median(column) / images for column in zip(*rounds, strict=True))
    ratios = [old / new for old, new in rounds]
    print(f"| SGDet, R@100 {result[0]['SGDet_R@100']:.1f} | {args.commit} | Now | Speed |\n|---|--:|--:|--:|")
    speed = f"{statistics.median(ratios):.1f}× ({min(ratios):.1f}–{max(ratios):.1f})"
    print(f"| An image, ms | {then:.2f} | {now:.2f} | {speed} |")


def main() -> None:
    cases = {"mixer": compare_mixers, "sgdet": compare_scoring}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--images", type=int, default=26_446, help="over all rounds")
    parser.add_argument("--detections", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", args.commit, "uniloader"], cwd=CHECKOUT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        with (
            ProcessPoolExecutor(1, context, use, (Path(earlier),)) as then,
            ProcessPoolExecutor(1, context, use, (CHECKOUT,)) as now,
        ):
            for case in args.cases:
                cases[case]([then, now], args)
                print(flush=True)


if __name__ == "__main__":
    main()

"""Every evaluator, fed one rank's share of the same seven records."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from tests.evaluation.batches import batch_of, random_scene
from uniloader import EVALUATORS

NAMES = ("CaptionEvaluator", "RetrievalEvaluator", "MaskedLMEvaluator", "SceneGraphEvaluator")
RECORDS = 7


def _record(seed):
    rng = np.random.default_rng(seed)
    graph, target = random_scene(rng)
    caption, *references = (" ".join(rng.choice(list("abcdefgh"), 6)) for _ in range(3))
    fields = {"references": references, "labels": rng.choice([-100, 1, 2], 5), "original_targets": target}
    outputs = {
        "captions": caption,
        "predictions": rng.integers(1, 3, 5),
        "losses": rng.random(5),
        "graphs": graph,
    }
    return fields, outputs | {"image_embeddings": rng.normal(size=4), "text_embeddings": rng.normal(size=4)}


def evaluate_share(rank, world_size, folder):
    for name in NAMES:
        evaluator = EVALUATORS.get(name)(output_dir=Path(folder, name))
        for start in range(0, RECORDS, 2 * world_size):
            slots = [start + rank, start + rank + world_size]
            fields, outputs = (
                {k: [row[k] for row in rows] for k in rows[0]}
                for rows in zip(*map(_record, slots), strict=True)
            )
            batch = batch_of(
                [s % RECORDS for s in slots], [s % 5 for s in slots], [s >= RECORDS for s in slots], **fields
            )
            evaluator.process(
                batch | {"text_to_image": torch.arange(2), "to_original": [[1, 1, 0, 0]] * 2}, outputs
            )
        if (scores := evaluator.evaluate()) is not None:
            Path(folder, name, f"scores_{rank}.json").write_text(json.dumps(scores))


def run_rank(rank, world_size, folder, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=world_size)
    evaluate_share(rank, world_size, folder)
    dist.destroy_process_group()

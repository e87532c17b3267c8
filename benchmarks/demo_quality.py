"""How far the demo's model gets beyond baselines that ignore their input, and what shuffled images cost it.

Run `uniloader demo` first. The exit status is 1 if a task closes less than a quarter of the gap from its
baseline to the best possible score, or if shuffled images keep more than half of a gain.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from uniloader import CfgNode, build_test_loader, get_cfg
from uniloader.config import EVALUATORS
from uniloader.engine import Checkpointer
from uniloader.loader.run_setup import RunSetup, TaskSetup
from uniloader.modeling import build_model

Predictor = Callable[[dict[str, Any]], Any]

SPLIT = "val"
METRICS = {
    "caption": ("BLEU-4", "ROUGE-L", "CIDEr"),
    "retrieval": ("t2i_R@1", "t2i_R@5", "i2t_R@1"),
    "mlm": ("accuracy",),
    "scene_graph": ("PredCls_R@20", "PredCls_mR@20"),
}
NEEDS_IMAGES = ("caption", "retrieval")


def score(setup: TaskSetup, batches: list[dict[str, Any]], predict: Predictor) -> dict[str, float]:
    evaluator = setup.build_from_key(EVALUATORS, "EVALUATOR", output_dir=None)
    evaluator.reset()
    for batch in batches:
        evaluator.process(batch, predict(batch))
    return evaluator.evaluate()


def training_records(setup: TaskSetup) -> Iterator[Any]:
    dataset = setup.run.task(setup.name).dataset
    return (dataset[index] for index in range(len(dataset)))


def most_common(values: Iterator[Any]) -> Any:
    return Counter(values).most_common(1)[0][0]


def baseline(setup: TaskSetup, batches: list[dict[str, Any]]) -> dict[str, float]:
    """The most common caption, chance, the most common token, or the most common predicate."""
    if setup.name == "retrieval":
        chance = 100 / sum(len(batch["keys"]) for batch in batches)
        return {metric: int(metric.partition("@")[2]) * chance for metric in METRICS["retrieval"]}
    records = training_records(setup)
    if setup.name == "caption":
        # Training's most common caption names a lone object, which would be too easy to beat.
        caption = most_common(text for batch in batches for texts in batch["references"] for text in texts)
        return score(setup, batches, lambda batch: {"captions": [caption] * len(batch["keys"])})
    if setup.name == "mlm":
        token = most_common(i for record in records for i in setup.tokenizer.tokenize(record.captions[0])[0])
        labels = torch.cat([batch["labels"][batch["labels"] >= 0] for batch in batches])
        return {"accuracy": 100 * (labels == token).double().mean().item()}
    predicate = most_common(int(p) for record in records for p in record.relations[:, 2])
    scores = torch.eye(len(setup.dataset.metadata.predicate_names))[predicate]

    def graph(target: dict[str, Any]) -> dict[str, Any]:
        pairs = (1 - torch.eye(len(target["boxes"]))).nonzero()
        return {**target, "pairs": pairs, "predicate_scores": scores.expand(len(pairs), -1)}

    return score(setup, batches, lambda batch: {"graphs": [graph(target) for target in batch["targets"]]})


def best_possible(setup: TaskSetup, batches: list[dict[str, Any]]) -> dict[str, float]:
    """A true caption for each image, or else 100, although scenes with equal captions keep recall lower."""
    if setup.name == "caption":
        return score(setup, batches, lambda batch: {"captions": [texts[0] for texts in batch["references"]]})
    return dict.fromkeys(METRICS[setup.name], 100.0)


def with_shuffled_images(batches: list[dict[str, Any]]) -> list[dict[str, Any]]:
    images = torch.cat([batch["images"] for batch in batches])
    images = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]
    parts = images.split([len(batch["images"]) for batch in batches])
    return [{**batch, "images": part} for batch, part in zip(batches, parts, strict=True)]


@torch.no_grad()
def report(cfg: CfgNode, model: Any, task: str) -> bool:
    """Print the task's rows, and say whether all of them pass."""

    def predict(batch: dict[str, Any]) -> Any:
        return model.predict(task, batch)

    setup, batches = RunSetup(cfg).task(task, SPLIT), list(build_test_loader(cfg, task, SPLIT))
    low, high, own = baseline(setup, batches), best_possible(setup, batches), score(setup, batches, predict)
    shuffled = score(setup, with_shuffled_images(batches), predict) if task in NEEDS_IMAGES else None
    passed = True
    for metric in METRICS[task]:
        gain = own[metric] - low[metric]
        closed = gain / (high[metric] - low[metric])
        row = f"{task:12}{metric:15}{low[metric]:9.2f}{own[metric]:9.2f}{high[metric]:9.2f}{closed:12.0%}"
        passed &= closed >= 0.25
        if shuffled is not None and gain > 0:
            lost = (own[metric] - shuffled[metric]) / gain
            row += f"{shuffled[metric]:10.2f}{lost:11.0%}"
            passed &= lost >= 0.5
        print(row)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("output/demo"))
    folder = parser.parse_args().folder
    cfg = get_cfg()
    cfg.merge_from_file(folder / "config.yaml")
    model = build_model(cfg).eval()
    checkpointer = Checkpointer(model, str(folder))
    checkpointer.load(checkpointer.get_checkpoint_file(), checkpointables=[])
    print(f"{'task':12}{'metric':15} baseline    model     best  gap closed  shuffled  gain lost")
    verdicts = [report(cfg, model, task) for task in METRICS]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())

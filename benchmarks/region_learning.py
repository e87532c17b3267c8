"""Do the region heads learn? Each score beside a baseline that ignores the image.

python benchmarks/region_learning.py [SGCls SGDet referring choice] [fit --data-root FOLDER]

The first four train on drawn scenes and are scored on held-out ones. `fit` trains and scores PredCls on the
same ten Visual Genome images of configs/four_tasks_mini.yaml: a check of fitting, not of generalisation.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from uniloader import CfgNode, get_cfg
from uniloader.demo.files import write_scene_graphs
from uniloader.demo.scenes import COLOURS, PREDICATES, SHAPES, Scene, random_scene
from uniloader.engine import run_config
from uniloader.evaluation import referring_scores, scene_graph_scores
from uniloader.evaluation.evaluator import box_iou
from uniloader.loader.run_setup import RunSetup

Splits = dict[str, list[Scene]]
Baselines = dict[str, float]

STEPS = {"SGCls": 250, "SGDet": 600, "referring": 300, "choice": 400, "fit": 200}
K = 20


def graph_task(folder: Path, splits: Splits, mode: str) -> tuple[dict[str, Any], Baselines]:
    write_scene_graphs(folder, splits)
    data = {"NAME": "VisualGenomeH5", "GRAPHS": "VG-SGG.h5", "DICTS": "VG-SGG-dicts.json", "VAL_SIZE": 0}
    data |= {"IMAGE_DATA": "image_data.json", "IMAGE_ROOT": "images"}
    train, test = ([true_graph(scene) for scene in splits[split]] for split in ("train", "test"))
    if mode == "SGCls":  # the commonest class, with every predicate right, as the boxes give those away
        commonest = Counter(label for graph in train for label in graph["labels"]).most_common(1)[0][0]
        guesses = [as_prediction({**graph, "labels": [commonest] * len(graph["boxes"])}) for graph in test]
    else:  # for every image, the training triples that recall the most in training
        guesses = [as_prediction(best_fixed_graph(train[:300]))] * len(test)
    metric = f"{mode}_R@{K}"
    task = {"TYPE": {"NAME": "SceneGraph", "MODE": mode}, "TRAIN": data, "TEST": {"test": data}}
    return task, {metric: scene_graph_scores(dict(enumerate(guesses)), dict(enumerate(test)), mode)[metric]}


def true_graph(scene: Scene) -> dict[str, Any]:
    return {
        "boxes": [item.box for item in scene.objects],
        "labels": [SHAPES.index(item.shape) + 1 for item in scene.objects],
        "relations": [(a, b, PREDICATES.index(where) + 1) for a, b, where in scene.relations],
    }


def as_prediction(graph: dict[str, Any]) -> dict[str, Any]:
    relations = np.reshape(graph["relations"], (-1, 3))
    scores = np.eye(relations[:, 2].max() + 1)[relations[:, 2]]
    return {
        **graph,
        "scores": [1] * len(graph["boxes"]),
        "pairs": relations[:, :2],
        "predicate_scores": scores,
    }


def best_fixed_graph(graphs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    triples = [(graph, *relation) for graph in graphs for relation in graph["relations"]]
    ends = np.array([(graph["boxes"][a], graph["boxes"][b]) for graph, a, b, _ in triples], np.float64)
    names = np.array([(graph["labels"][a], graph["labels"][b], where) for graph, a, b, where in triples])
    recalls = (names[:, None] == names).all(2) & (
        box_iou(ends[:, None], ends[None], inclusive=True) >= 0.5
    ).all(2)
    chosen = []
    for _ in range(K):
        chosen.append(recalls.sum(1).argmax())
        recalls = recalls & ~recalls[chosen[-1]]
    relations = [(2 * i, 2 * i + 1, names[row, 2]) for i, row in enumerate(chosen)]
    return {"boxes": ends[chosen].reshape(-1, 4), "labels": names[chosen, :2].ravel(), "relations": relations}


def referring_task(folder: Path, splits: Splits) -> tuple[dict[str, Any], Baselines]:
    """Flat RefCOCO files. A name says nothing of a place, so the baseline is the best fixed box."""
    data, boxes = {}, {}
    for first, (split, scenes) in zip((0, 10**6), splits.items(), strict=True):
        entries = []
        for number, scene in enumerate(scenes, first):
            name = f"COCO_train2014_{number:012}"
            scene.render().save(folder / f"{name}.jpg", quality=92)
            for item in scene.objects:
                left, top, right, bottom = item.box
                entries.append({"img_id": f"{name}_{len(entries)}", "sents": f"the {item.name}"})
                entries[-1].update(
                    bbox=[left, top, right - left, bottom - top], height=scene.size, width=scene.size
                )
        (folder / f"{split}.json").write_text(json.dumps(entries))
        data[split] = {"NAME": "RefCoco", "ANNOTATIONS": f"{split}.json", "IMAGE_ROOT": "."}
        boxes[split] = np.array([item.box for scene in scenes for item in scene.objects], np.float64)
    some = boxes["train"][:1500]
    best = some[(box_iou(some[:, None], some[None]) >= 0.5).sum(1).argmax()]
    blind = referring_scores([best] * len(boxes["test"]), boxes["test"])
    task = {"TYPE": "ReferringExpression", "TRAIN": data["train"], "TEST": {"test": data["test"]}}
    return task, {"accuracy@0.5": blind["accuracy@0.5"]}


def choice_task(folder: Path, splits: Splits, rng: Generator) -> tuple[dict[str, Any], Baselines]:
    """VCR files. The baseline takes the choice whose text was right most often in training."""
    data, entries = {}, {}
    for split, scenes in splits.items():
        entries[split] = [question(folder, f"{split}{i}", scene, rng) for i, scene in enumerate(scenes)]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries[split]))
        data[split] = {"NAME": "Vcr", "ANNOTATIONS": f"{split}.jsonl", "IMAGE_ROOT": "."}

    def guessed_right(kind: str) -> Any:
        wins = Counter(e[f"{kind}_choices"][e[f"{kind}_label"]][-1] for e in entries["train"])
        picks = [np.argmax([wins[text[-1]] for text in e[f"{kind}_choices"]]) for e in entries["test"]]
        return np.equal(picks, [entry[f"{kind}_label"] for entry in entries["test"]])

    answers, reasons = guessed_right("answer"), guessed_right("rationale")
    blind = {"Q2A": answers, "QA2R": reasons, "Q2AR": answers & reasons}
    task = {"TYPE": "MultipleChoice", "TRAIN": data["train"], "TEST": {"test": data["test"]}}
    return task, {name: 100 * float(right.mean()) for name, right in blind.items()}


def question(folder: Path, name: str, scene: Scene, rng: Generator) -> dict[str, Any]:
    """The answers are colours, among them those of the other objects; the rationales are shapes."""
    scene.render().save(folder / f"{name}.jpg", quality=92)
    boxes = [[*item.box, 1.0] for item in scene.objects]
    (folder / f"{name}.json").write_text(
        json.dumps({"height": scene.size, "width": scene.size, "boxes": boxes})
    )
    asked = int(rng.integers(len(scene.objects)))
    present = [item.colour for item in scene.objects]
    absent = rng.permutation([colour for colour in COLOURS if colour not in present]).tolist()
    colours, shapes = rng.permutation([*present, *absent][:4]).tolist(), rng.permutation(SHAPES).tolist()
    return {
        "annot_id": name,
        "img_fn": f"{name}.jpg",
        "metadata_fn": f"{name}.json",
        "objects": ["thing"] * len(boxes),
        "question": ["what", "is", [asked]],
        "answer_choices": [[colour] for colour in colours],
        "answer_label": colours.index(scene.objects[asked].colour),
        "rationale_choices": [["a", shape] for shape in shapes],
        "rationale_label": shapes.index(scene.objects[asked].shape),
    }


def drawn_config(name: str, folder: Path, seed: int) -> tuple[CfgNode, Baselines]:
    rng = np.random.default_rng(seed)
    splits = {
        split: [random_scene(rng, 3) for _ in range(n)] for split, n in (("train", 2000), ("test", 300))
    }
    if name == "referring":
        task, baselines = referring_task(folder, splits)
    else:
        task, baselines = (
            choice_task(folder, splits, rng) if name == "choice" else graph_task(folder, splits, name)
        )
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "the", "what", "is", "thing", *"012"]
    (folder / "vocab.txt").write_text("\n".join([*words, *COLOURS, *SHAPES]))
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {
            "DATA_ROOT": str(folder),
            "TOKENIZER": {"PATH": "vocab.txt"},
            "SOLVER": {"BASE_LR": 1.5e-3, "WARMUP_ITERS": 20, "CLIP_GRAD_NORM": 1.0, "CHECKPOINT_PERIOD": 0},
            "TASKS": {
                name: {**task, "BATCH_SIZE": 8 if name == "SGDet" else 16, "TRANSFORMS": ["Normalize"]}
            },
        }
    )
    return cfg, baselines


def fit_config(data_root: str) -> tuple[CfgNode, Baselines, float]:
    """The config, the score of the commonest predicate for every pair, and that of perfect predictions."""
    cfg = get_cfg()
    cfg.merge_from_file(Path(__file__).parents[1] / "configs/four_tasks_mini.yaml")
    cfg.merge_from_other_cfg(
        {"DATA_ROOT": data_root, "TASKS": dict.fromkeys(["caption", "retrieval", "mlm"])}
    )
    dataset = RunSetup(cfg).task("scene_graph").dataset
    graphs = {index: vars(dataset[index]) for index in range(len(dataset))}
    commonest = Counter(p for graph in graphs.values() for _, _, p in graph["relations"]).most_common(1)[0][0]
    guesses = {
        index: {
            **graph,
            "relations": [(*ends, commonest) for ends in permutations(range(len(graph["boxes"])), 2)],
        }
        for index, graph in graphs.items()
    }
    blind, best = (
        scene_graph_scores({index: as_prediction(graph) for index, graph in given.items()}, graphs)[
            "PredCls_R@100"
        ]
        for given in (guesses, graphs)
    )
    return cfg, {"PredCls_R@100": blind}, best


def measure(name: str, folder: Path, args: argparse.Namespace) -> list[str]:
    cfg, baselines, best = (
        fit_config(args.data_root) if name == "fit" else (*drawn_config(name, folder, args.seed), 100)
    )
    cfg.merge_from_other_cfg({"OUTPUT_DIR": str(folder / "out"), "CACHE_DIR": str(folder / "cache")})
    cfg.SEED, cfg.DATALOADER.NUM_WORKERS, cfg.SOLVER.MAX_ITER = args.seed, 0, args.steps or STEPS[name]
    started = time.process_time()
    (scores,) = (scores for splits in run_config(cfg).values() for scores in splits.values())
    return [
        f"{name:10} {metric:14} {scores[metric]:6.1f} {blind:6.1f} {best:6.1f}"
        f" {(scores[metric] - blind) / (best - blind):11.0%} {scores[metric] / best:8.0%}"
        f" {cfg.SOLVER.MAX_ITER:6} {time.process_time() - started:6.0f}"
        for metric, blind in baselines.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*", help="by default all; fit only with --data-root")
    parser.add_argument("--data-root", help="the folder that holds vg-scene-graphs/")
    parser.add_argument("--steps", type=int, help="in place of each run's own number")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    possible = [name for name in STEPS if args.data_root or name != "fit"]
    if not set(args.runs) <= set(possible):
        parser.error(f"choose among {', '.join(STEPS)}; fit needs --data-root")
    lines = ["run        metric          score  blind   best  gap closed  of best  steps  CPU s"]
    for name in args.runs or possible:
        with tempfile.TemporaryDirectory() as folder:
            lines += measure(name, Path(folder), args)
    print("\n".join(lines))


if __name__ == "__main__":
    main()

import csv
import json
from collections import Counter
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.evaluation import brute_force
from tests.evaluation.batches import ON, RIDING, WEARING, batch_of, random_scene, rider
from uniloader import DATASETS, EVALUATORS, CfgNode, ConfigError, DataError, Metadata, Record
from uniloader.config.components import Lazy, build_component
from uniloader.evaluation import SceneGraphEvaluator, scene_graph_scores
from uniloader.evaluation.scene_graph_metrics import read_prediction, top_triples

KS = (1, 3, 8)


def scenes(count):
    rng = np.random.default_rng(0)
    predictions, targets = zip(*(random_scene(rng) for _ in range(count)), strict=True)
    return dict(enumerate(predictions)), dict(enumerate(targets))


def test_worked_example():
    prediction, target = rider()
    scores = scene_graph_scores({1: prediction}, {1: target}, ks=[3])
    assert (scores["PredCls_R@3"], scores["PredCls_ngR@3"]) == pytest.approx((200 / 3, 100))
    # The second image has no prediction and counts as missed; the third has no relation and is skipped.
    targets = {1: target, 2: {**target, "relations": [[0, 1, ON]]}, 3: {**target, "relations": []}}
    scores = scene_graph_scores({1: prediction}, targets, ks=[3])
    assert (scores["PredCls_R@3"], scores["PredCls_mR@3"]) == pytest.approx((100 / 3, 50))
    assert scene_graph_scores({1: prediction}, targets, ks=[3], num_predicates=6)["PredCls_mR@3"] == 25


def test_object_scores_rank_triples_except_in_predcls():
    prediction, target = rider()
    predictions, targets = (
        {1: {**prediction, "scores": [1, 0.5, 1]}},
        {1: {**target, "relations": [[0, 1, ON]]}},
    )
    assert scene_graph_scores(predictions, targets, "PredCls", ks=[1])["PredCls_R@1"] == 100
    assert scene_graph_scores(predictions, targets, "SGCls", ks=[1])["SGCls_R@1"] == 0


@pytest.mark.parametrize(("right", "recall"), [(4, 100), (3.99, 0)])
def test_iou_counts_inclusive_pixels(right, recall):
    prediction, target = rider()
    target = {**target, "boxes": [[0, 0, 9, 9]] * 3, "relations": [[0, 1, ON]]}
    prediction["boxes"] = [[0, 0, 9, 9], [0, 0, right, 9], [0, 0, 9, 9]]
    assert scene_graph_scores({1: prediction}, {1: target}, "SGDet")["SGDet_R@20"] == recall


def test_random_scenes_score_as_by_brute_force():
    predictions, targets = scenes(150)
    scores = scene_graph_scores(predictions, targets, "SGDet", ks=KS)
    assert scores == pytest.approx(brute_force.scores(predictions, targets, "SGDet", 4, KS))
    assert 0 < scores["SGDet_R@1"] < scores["SGDet_R@8"] < scores["SGDet_ngR@8"] < 100


@pytest.mark.parametrize("mode", ["PredCls", "SGDet"])
def test_repeating_and_reordering_objects_and_pairs_changes_nothing(mode):
    predictions, targets = scenes(100)
    rng = np.random.default_rng(1)

    def disguised(graph):
        count, pairs = len(graph["boxes"]), graph["pairs"]
        objects, rows = rng.permutation(2 * count), rng.permutation(3 * len(pairs))
        return {
            **{name: graph[name][objects % count] for name in ("boxes", "labels", "scores")},
            "pairs": np.argsort(objects)[np.vstack([pairs, pairs, pairs + count])[rows]],
            "predicate_scores": np.vstack([graph["predicate_scores"]] * 3)[rows],
        }

    again = {key: disguised(graph) for key, graph in predictions.items()}
    assert scene_graph_scores(again, targets, mode, ks=KS) == scene_graph_scores(
        predictions, targets, mode, ks=KS
    )


def test_a_pair_listed_once_per_predicate_cannot_evade_the_constraint():
    prediction, target = rider()
    prediction |= {"pairs": [[0, 1], [0, 1], [0, 2]], "predicate_scores": np.eye(4)[[ON, RIDING, WEARING]]}
    assert scene_graph_scores({1: prediction}, {1: target})["PredCls_R@20"] == pytest.approx(200 / 3)


@pytest.mark.parametrize("name", ["boxes", "scores", "predicate_scores"])
def test_nan_recalls_nothing(name):
    prediction, target = rider()
    prediction[name] = np.full(np.shape(prediction[name]), np.nan)
    assert set(scene_graph_scores({1: prediction}, {1: target}, "SGDet").values()) == {0}


def perfect(target):
    pairs, rows = np.unique(target["relations"][:, :2], axis=0, return_inverse=True)
    counts = np.zeros((len(pairs), 51))
    np.add.at(counts, (rows.ravel(), target["relations"][:, 2]), 1)
    return {
        **target,
        "scores": np.ones(len(target["boxes"])),
        "pairs": pairs,
        "predicate_scores": counts / counts.sum(),
    }


def most_recall(target, constrained, k):
    """The best that k triples can do, if each recalls only the true triples that it equals."""
    objects, gains = brute_force.objects_of(target), {}
    for (*pair, p), n in Counter(
        (objects[s], objects[o], p) for s, o, p in target["relations"]
    ).most_common():
        gains.setdefault((*pair, constrained or p), n)
    return 100 * sum(list(gains.values())[:k]) / len(target["relations"])


def test_perfect_predictions_of_real_graphs_score_the_most_allowed(real_data):
    folder = real_data / "vg-sgg-h5"
    dataset = DATASETS.get("VisualGenomeH5")(
        str(folder / "mini_VG-SGG.h5"), str(folder / "mini_VG-SGG-dicts.json"), stage="test"
    )
    records = [dataset[i] for i in range(len(dataset))]
    targets = {
        r.key: {n: np.asarray(getattr(r, n)) for n in ("boxes", "labels", "relations")} for r in records
    }
    assert (len(targets), sum(len(t["relations"]) for t in targets.values())) == (751, 4045)
    predictions, ks = {key: perfect(target) for key, target in targets.items()}, (2, 20, 50, 100)
    scores = scene_graph_scores(predictions, targets, ks=ks)
    assert scores == pytest.approx(brute_force.scores(predictions, targets, "PredCls", 50, ks))
    assert scores["PredCls_R@100"] < scores["PredCls_ngR@100"] == 100
    # At an IoU of 1 a triple recalls only its equals, so the optimum is known exactly.
    exact = scene_graph_scores(predictions, targets, ks=ks, iou_threshold=1)
    for prefix, k in ((prefix, k) for prefix in ("", "ng") for k in ks):
        name, most = f"PredCls_{prefix}R@{k}", fmean(most_recall(t, not prefix, k) for t in targets.values())
        assert exact[name] == pytest.approx(most)
        assert scores[name] >= exact[name]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pairs": [[0, 1], [0, 3]]}, "names the object 3"),
        ({"pairs": [[0, 1]]}, "for 1 pairs"),
        ({"boxes": [1, 2, 3, 4]}, r"Give \(N, 4\)"),
        ({"predicate_scores": [[0, -1.0], [0, 1]]}, "give probabilities"),
    ],
)
def test_a_malformed_graph_is_refused_by_name(change, message):
    prediction, target = rider()
    with pytest.raises(DataError, match=f"image 'x': .*{message}"):
        scene_graph_scores({"x": prediction | change}, {"x": target})


@pytest.mark.parametrize("options", [{"mode": "sgdet"}, {"ks": [0]}, {"iou_threshold": 50}])
def test_an_unknown_protocol_is_refused(options):
    with pytest.raises(ConfigError):
        scene_graph_scores({}, {}, **options)


def evaluate(evaluator, prediction, target, to_original=(1, 1, 0, 0)):
    batch = batch_of([0], original_targets=[target], to_original=torch.tensor([to_original]))
    evaluator.process(batch, {"graphs": [prediction]})
    return evaluator.evaluate()


@pytest.mark.parametrize("mode", ["SGCls", "SGDet"])
def test_boxes_are_scored_and_written_in_original_pixels(tmp_path, mode):
    prediction, target = rider()
    prediction["boxes"] = (torch.tensor(target["boxes"]) - torch.tensor([30, 7] * 2)) / torch.tensor(
        [3, 7] * 2
    )
    metadata = Metadata(predicate_names=["", "on", "=1+1", "wearing", "near, by"])
    evaluator = SceneGraphEvaluator(tmp_path, metadata, SimpleNamespace(mode=mode), ks=[3])
    scores = evaluate(evaluator, prediction, target, (3, 7, 30, 7))
    assert scores == pytest.approx(
        {f"{mode}_{n}@3": v for n, v in {"R": 200 / 3, "ngR": 100, "mR": 50, "ngmR": 75}.items()}
    )
    (written,) = json.loads((tmp_path / "scene_graphs.json").read_text())
    assert written["bbox"] == target["boxes"]
    assert (written["rel_pairs"], written["rel_labels"]) == ([[0, 1], [0, 2]], [ON, WEARING])
    table = csv.DictReader((tmp_path / "per_predicate.csv").read_text().splitlines())
    recall = {row["predicate"]: float(row[f"{mode}_R@3"]) for row in table}
    assert recall == {"on": 100, "'=1+1": 0, "wearing": 100, "near, by": 0}
    protocol = json.loads((tmp_path / "protocol.json").read_text())
    assert (protocol["mode"], protocol["iou_threshold"], protocol["predicates"]) == (mode, 0.5, 4)


def test_images_without_annotations_are_written_but_not_scored(tmp_path):
    assert evaluate(SceneGraphEvaluator(tmp_path), rider()[0], {"boxes": None}) == {}
    assert [file.name for file in tmp_path.iterdir()] == ["scene_graphs.json"]


def test_zero_shot_recall_counts_only_triples_unseen_in_training():
    prediction, target = rider()
    train = [Record(key="t", boxes=target["boxes"], labels=[2, 1, 3], relations=[[1, 0, ON], [0, 1, RIDING]])]
    evaluator = build_component(
        EVALUATORS, CfgNode({"NAME": "SceneGraphEvaluator"}), {"train_dataset": Lazy(lambda: train)}
    )
    assert evaluate(evaluator, prediction, target)["PredCls_zR@50"] == 50


def test_without_zero_shot_the_training_set_is_not_built():
    spec = CfgNode({"NAME": "SceneGraphEvaluator", "ZERO_SHOT": False, "KS": [5]})
    evaluator = build_component(EVALUATORS, spec, {"train_dataset": Lazy(lambda: pytest.fail("built"))})
    assert set(evaluate(evaluator, *rider())) == {f"PredCls_{name}@5" for name in ("R", "mR", "ngR", "ngmR")}


def test_an_unknown_predicate_is_a_miss_but_no_class_of_the_mean():
    prediction, target = rider()
    known = {**target, "relations": [[0, 1, ON]]}
    mixed = {**target, "relations": [[0, 1, ON], [0, 2, 0]]}
    before, after = (scene_graph_scores({1: prediction}, {1: graph}) for graph in (known, mixed))
    assert (before["PredCls_R@20"], after["PredCls_R@20"], after["PredCls_ngR@20"]) == (100, 50, 50)
    assert before["PredCls_mR@20"] == after["PredCls_mR@20"] == pytest.approx(100 / 3)
    evaluator = SceneGraphEvaluator()
    batch = batch_of([0], original_targets=[{**target, "relations": [[0, 2, 0]]}], to_original=[[1, 1, 0, 0]])
    evaluator.process(batch, {"graphs": [prediction]})
    assert evaluator.evaluate() == dict.fromkeys(before, 0)
    with pytest.raises(DataError, match="negative"):
        scene_graph_scores({}, {1: {**target, "relations": [[0, 1, -1]]}})


def awkward_graph(rng):
    """With ties, twin objects, repeated pairs, and scores that are 0 or not finite."""
    count, rows = rng.integers(2, 9), rng.integers(1, 80)
    table = rng.choice([0, 0.1, 0.2, *rng.random(rng.integers(30))], (rows, 4))
    table[rng.random(table.shape) < rng.choice([0, 0.05, 0.5])] = rng.choice([np.nan, np.inf])
    return {
        "boxes": rng.integers(0, 2, (count, 4)) + np.array([0, 0, 2, 2]),
        "labels": rng.integers(1, 3, count),
        "scores": rng.choice([0, 0.5, 0.7, 1], count),
        "pairs": rng.integers(0, count, (rows, 2)),
        "predicate_scores": table.astype(rng.choice([np.float32, np.float64])),
    }


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_best_few_triples_are_the_start_of_the_whole_ranking():
    rng = np.random.default_rng(0)
    for _ in range(300):
        prediction, limit = read_prediction(awkward_graph(rng), "", True), rng.integers(1, 12)
        rankings = zip(top_triples(prediction, limit), top_triples(prediction, 10**6), strict=True)
        for (few, scores), (every, all_scores) in rankings:
            assert few.relations.tolist() == every.relations[:limit].tolist()
            assert scores.tolist() == all_scores[:limit].tolist()

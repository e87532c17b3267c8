import numpy as np
import pytest
import torch

from tests.datasets.region_files import Scene, write_refcoco, write_vcr, write_visual_genome_h5
from tests.text.vocabularies import BERT, write_bert
from uniloader import ConfigError, DataError, Record, build_test_loader, get_cfg
from uniloader.engine import DefaultTrainer
from uniloader.evaluation import inference_on_dataset
from uniloader.modeling import build_model
from uniloader.modeling.heads.scene_graph import FrequencyPrior

# Two images of different sizes, whose objects swap places and roles.
SCENES = [
    Scene(10, (32, 64), [(2, 4, 24, 28), (36, 6, 60, 26)], ["cup", "desk"], [(0, 1, "to the left of")]),
    Scene(11, (40, 56), [(30, 14, 54, 38), (2, 2, 24, 24)], ["cup", "person"], [(0, 1, "to the right of")]),
]
KINDS = ["SGCls", "SGDet", "ReferringExpression", "MultipleChoice"]


@pytest.fixture
def setup(tmp_path):
    def make(kind):
        if kind == "ReferringExpression":
            name, options = "RefCoco", {**write_refcoco(tmp_path, SCENES), "split": "train"}
        elif kind == "MultipleChoice":
            name, options = "Vcr", write_vcr(tmp_path, SCENES)
        else:
            name = "VisualGenomeH5"
            options = {**write_visual_genome_h5(tmp_path, SCENES), "split": "train", "val_size": 0}
        data = {"NAME": name, **{key.upper(): value for key, value in options.items()}}
        task = {"TYPE": kind, "TRAIN": data, "TEST": {"val": data}, "TRANSFORMS": ["Normalize"]}
        if kind.startswith("SG"):
            task |= {"TYPE": {"NAME": "SceneGraph", "MODE": kind}, "HEAD": {"DIM": 32, "MAX_OBJECTS": 4}}
        words = write_bert(tmp_path / "bert", [*BERT, "cup", "desk", "person", "on", "touch"])
        cfg = get_cfg()
        cfg.merge_from_other_cfg({"TASKS": {"t": task}, "TOKENIZER": {"PATH": words}})
        cfg.OUTPUT_DIR, cfg.DATALOADER.NUM_WORKERS = str(tmp_path / "out"), 0
        torch.manual_seed(0)
        return cfg, build_model(cfg), next(iter(build_test_loader(cfg, "t", "val")))

    return make


def total_loss(model, batch):
    return sum(loss / max(count, 1) for loss, count in model("t", batch).values())


@pytest.mark.parametrize(
    ("kind", "metric", "steps"),
    list(zip(KINDS, ["SGCls_R@20", "SGDet_R@20", "accuracy@0.5", "Q2AR"], [15, 100, 60, 10], strict=True)),
)
def test_two_images_are_learnt(setup, kind, metric, steps):
    cfg, model, batch = setup(kind)

    def score():
        evaluator = DefaultTrainer.build_evaluator(cfg, "t", "val")
        return inference_on_dataset(model, build_test_loader(cfg, "t", "val"), evaluator)[metric]

    assert score() < 100
    assert all(weights.ndim for weights in model.parameters())  # FSDP cannot shard a scalar
    optimizer = torch.optim.Adam(model.parameters(), 5e-4 if kind == "ReferringExpression" else 1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        total_loss(model, batch).backward()
        optimizer.step()
    assert score() == 100


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_predictions_depend_neither_on_the_batch_nor_on_the_truth(setup, kind):
    cfg, model, batch = setup(kind)
    (together,) = model.eval().predict("t", batch).values()
    cfg.TASKS.t.TEST_BATCH_SIZE, alone = 1, []
    for single in build_test_loader(cfg, "t", "val"):
        given = ["boxes"] if kind in ("SGCls", "MultipleChoice") else []
        single["targets"] = [{name: target[name] for name in given} for target in single["targets"]]
        hidden = {
            k: v
            for k, v in single.items()
            if "referent" not in k and k not in ("answers", "original_targets")
        }
        alone.extend(*model.predict("t", hidden).values())
    torch.testing.assert_close(alone, list(together), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["SGCls", "SGDet", "MultipleChoice"])
def test_missing_and_flat_boxes_leave_every_weight_a_finite_gradient(setup, kind):
    _, model, batch = setup(kind)
    total_loss(model, batch).backward()
    used = [weights for weights in model.parameters() if weights.grad is not None]
    if "mentions" in batch:
        batch["mentions"][:] = -1
    for boxes in ([[64.0, 0, 64, 20]], []):
        target = {"boxes": torch.tensor(boxes).view(-1, 4), "labels": torch.ones(len(boxes)).long()}
        batch["targets"] = [{**target, "relations": torch.zeros(0, 3).long()}] * 2
        model.zero_grad()
        total_loss(model, batch).backward()
        assert all(
            weights.grad.isfinite().all() for weights in used
        )  # sharded ranks must reduce the same ones
    assert len(*model.eval().predict("t", batch).values()) >= 2


@pytest.mark.parametrize("kind", KINDS)
def test_mixed_precision(setup, kind):
    _, model, batch = setup(kind)
    with torch.autocast("cpu", torch.bfloat16):
        loss = total_loss(model, batch)
    loss.backward()
    assert loss.isfinite()


def test_the_prior_counts_predicates_and_unrelated_pairs_by_class():
    records = [Record(key="k", labels=[1, 2, 2], relations=[[0, 1, 1], [0, 1, 1]])] * 500
    shares = FrequencyPrior(records, 3, 3)(torch.tensor([1, 2, 1]), torch.tensor([2, 1, 1])).exp()
    np.testing.assert_allclose(shares, [[0.5, 0.5, 0], [1, 0, 0], [5 / 6, 1 / 6, 0]], atol=2e-3)
    assert shares.min() > 0
    with pytest.raises(DataError, match="record k"):
        FrequencyPrior(records, 2, 3)
    with pytest.raises(ConfigError, match="smaller VOCABULARY"):
        FrequencyPrior(records, 1704, 311)


@torch.no_grad()
def test_the_prior_shifts_an_untrained_head_to_the_training_predicates(setup):
    cfg, _, batch = setup("SGCls")
    cfg.TASKS.t.TYPE.MODE, cfg.TASKS.t.HEAD.FREQUENCY_PRIOR = "PredCls", True
    graphs = build_model(cfg).predict("t", batch)["graphs"]
    assert [graph["predicate_scores"].argmax(1).tolist() for graph in graphs] == [[2, 0], [3, 0]]

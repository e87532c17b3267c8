import pytest
import torch

from tests.tasks.class_data import COLOURS, class_folders, config
from uniloader import build_test_loader
from uniloader.engine import run_config
from uniloader.modeling import build_model
from uniloader.structures.modes import evaluating
from uniloader.utils.errors import ConfigError

PETS = {"blue": "cat", "green": "dog"}


def zero_shot(folder):
    data = class_folders(folder / "a", PETS)
    cfg = config(folder, None, data, TEMPLATES="a {}")
    cfg.TASKS.pairs = {"TYPE": "Retrieval", "TRAIN": data}
    return cfg


def test_the_head_learns_and_scores_a_test_set_with_fewer_classes(tmp_path):
    cfg = config(
        tmp_path,
        class_folders(tmp_path / "a", COLOURS.keys()),
        class_folders(tmp_path / "b", ["green", "red"]),
    )
    cfg.merge_from_list(["SOLVER.MAX_ITER=20", "SOLVER.BASE_LR=1e-3", "TASKS.t.BATCH_SIZE=6"])
    assert run_config(cfg)["t"]["val"] == {"top1": 100, "top5": 100, "mean_per_class": 100}


def test_without_training_data_two_test_sets_must_agree(tmp_path):
    cfg = config(tmp_path, None, class_folders(tmp_path / "a", ["blue", "green"]))
    cfg.TASKS.t.TEST.other = class_folders(tmp_path / "b", ["green", "red"])
    with pytest.raises(ConfigError, match="has the classes green, red, but the model has blue, green"):
        build_model(cfg).predict("t", next(iter(build_test_loader(cfg, "t", "other"))))


def test_zero_shot_embeds_the_texts_anew_in_each_evaluation(tmp_path):
    cfg = zero_shot(tmp_path)
    model, (batch,) = build_model(cfg), build_test_loader(cfg, "t", "val")
    scores = []
    for _ in range(2):
        with evaluating(model):
            scores.append(model.predict("t", batch)["class_scores"])
            for weights in model.head("pairs").text.parameters():
                weights.neg_()
    torch.testing.assert_close(scores[1], -scores[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["TASKS.pairs.TYPE", "Caption"], "head of a Retrieval task. Add one"),
        (["TASKS.more", "{TYPE: Retrieval, TRAIN: x}"], "HEAD.RETRIEVAL_TASK"),
        (["TASKS.t.TRANSFORMS", "[Normalize]"], "same TOKENIZER and Normalize"),
        (["TASKS.t.TRAIN", "{NAME: ImageFolder, ROOT: a}"], "only scored"),
    ],
)
def test_zero_shot_is_refused_where_it_would_mean_nothing(tmp_path, change, message):
    cfg = zero_shot(tmp_path)
    cfg.merge_from_list(change)
    with pytest.raises(ConfigError, match=message):
        build_model(cfg)

import json

import numpy as np
import pytest
import torch

from tests.datasets.region_files import scenes, write_refcoco
from tests.tasks.text_data import config, evaluation_batches, train_batches
from uniloader import ConfigError
from uniloader.evaluation import ReferringExpressionEvaluator, referring_scores

BOXES = scenes(1)[0].boxes
TRANSFORMS = [{"NAME": "RandomCrop", "SIZE": 60}, {"NAME": "Resize", "SIZE": [30, 90]}, "RandomFlip"]


@pytest.fixture
def cfg(tmp_path):
    options = write_refcoco(tmp_path, scenes(2) + scenes(1, "val", 50))
    data = {"NAME": "RefCoco", **{name.upper(): value for name, value in options.items()}}
    flipped = [{"NAME": "Resize", "SIZE": [32, 256]}, {"NAME": "RandomFlip", "PROB": 1}]
    task = {"TYPE": "ReferringExpression", "TRANSFORMS": TRANSFORMS, "TEST_TRANSFORMS": flipped}
    return config(tmp_path, task, [], DATASETS={"data": data})


def test_the_referent_box_holds_its_object_after_crops_and_flips(cfg):
    for batch in train_batches(cfg, 12):
        for image, box, target in zip(
            batch["images"], batch["referent_boxes"], batch["targets"], strict=True
        ):
            assert torch.equal(box, target["boxes"][target["referent"]])
            left, top, right, bottom = box.round().int().tolist()
            colour = image[:, top:bottom, left:right].flatten(1).float().median(1).values
            assert colour.argmax() + 1 == target["labels"][target["referent"]]  # red, green or blue
            assert colour.min() < 80


def test_boxes_are_scored_and_written_in_original_pixels(cfg, tmp_path):
    evaluator = ReferringExpressionEvaluator(tmp_path)
    for number, batch in enumerate(evaluation_batches(cfg)):
        boxes = batch["referent_boxes"].clone()
        if number == 2:
            boxes[0, 3] -= 0.6 * (boxes[0, 3] - boxes[0, 1])
            boxes[1, 0] = torch.nan
        evaluator.process(batch, {"boxes": boxes})
    assert evaluator.evaluate() == pytest.approx({"accuracy@0.5": 400 / 6, "mean_IoU": 440 / 6})
    written = json.loads((tmp_path / "referents.json").read_text())
    np.testing.assert_allclose([entry["bbox"] for entry in written[:4:2]], BOXES[:2])


def test_an_iou_of_one_half_counts():
    scores = referring_scores([[0, 0, 10, 5], [0, 0, 10, 4.9]], [[0, 0, 10, 10]] * 2)
    assert scores["accuracy@0.5"] == 50


def test_texts_without_a_referent_are_written_but_cannot_train(tmp_path):
    cfg = config(tmp_path, {"TYPE": "ReferringExpression"}, [(1, ["a", "b"]), (2, ["c"])])
    evaluator = ReferringExpressionEvaluator(tmp_path)
    evaluator.process(*evaluation_batches(cfg), {"boxes": [[0, 0, 1, 1]] * 3})
    assert evaluator.evaluate() == {}
    written = json.loads((tmp_path / "referents.json").read_text())
    assert [(entry["key"], entry["caption_index"]) for entry in written] == [("0", 0), ("0", 1), ("1", 0)]
    with pytest.raises(ConfigError, match="boxes and referent"):
        train_batches(cfg)

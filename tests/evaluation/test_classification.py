import json

import numpy as np
import pytest
import torch
from torchmetrics.functional.classification import multiclass_accuracy

from tests.evaluation.batches import batch_of
from uniloader.evaluation import ClassificationEvaluator, classification_scores
from uniloader.utils.errors import DataError


def test_scores_equal_those_of_torchmetrics():
    generator = torch.Generator().manual_seed(0)
    labels = (torch.rand(500, generator=generator) ** 2 * 12).long()
    scores = torch.randn(500, 12, generator=generator) + 1.5 * torch.eye(12)[labels] * (labels[:, None] % 3)
    labels[::7] = -100
    asked = {"top1": (1, "micro"), "top5": (5, "micro"), "mean_per_class": (1, "macro")}
    expected = {
        name: 100 * float(multiclass_accuracy(scores, labels, 12, average, top_k=k, ignore_index=-100))
        for name, (k, average) in asked.items()
    }
    assert classification_scores(scores, labels) == pytest.approx(expected, abs=1e-4)
    assert len({round(value) for value in expected.values()}) == 3


def test_ties_and_nan_count_against_the_right_class():
    assert classification_scores(np.zeros((2, 6)), [0, 5]) == {"top1": 0, "top5": 0, "mean_per_class": 0}
    assert classification_scores([[np.nan, 0]], [0]) == {"top1": 0, "top5": 0, "mean_per_class": 0}
    assert classification_scores([[np.nan, 9]], [1]) == {"top1": 0, "top5": 100, "mean_per_class": 0}


def test_the_mean_is_over_the_classes_that_occur():
    assert classification_scores(np.eye(4)[[0, 0, 0, 3]], [0, 0, 0, 1])["mean_per_class"] == 50


def test_the_evaluator_writes_every_record_and_scores_the_labelled(tmp_path):
    evaluator = ClassificationEvaluator(tmp_path)
    labels, scores = torch.tensor([1, -100, 0, 0]), torch.tensor([[0, 1.0], [2, 0], [0, 3], [1, 0]])
    batch = batch_of([0, 1, 2, 0], padding=[False] * 3 + [True], labels=labels, class_names=("cat", "dog"))
    evaluator.process(batch, {"class_scores": scores})
    assert evaluator.evaluate() == {"top1": 50, "top5": 100, "mean_per_class": 50}
    written = json.loads((tmp_path / "classes.json").read_text())
    assert [(row["classes"][0], row.get("label_name"), row.get("rank")) for row in written] == [
        ("dog", "dog", 1),
        ("cat", None, None),
        ("dog", "cat", 2),
    ]
    with pytest.raises(DataError, match="each of the task's 2 classes, and none to a background"):
        evaluator.process(batch, {"class_scores": torch.zeros(4, 3)})


@pytest.mark.parametrize("labels", [[2], [-1], [0, 1], [0.5]])
def test_labels_that_do_not_fit_are_refused(labels):
    with pytest.raises(DataError, match="Give"):
        classification_scores([[0.0, 1.0]], labels)

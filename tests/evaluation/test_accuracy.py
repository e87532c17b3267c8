import json

import pytest
import torch

from uniloader import DataError
from uniloader.evaluation.accuracy import AccuracyEvaluator


def batch(answers, **more):
    rows = {"keys": ["a", "b", "filler"], "indices": [0, 1, 0], "group_ids": [0, 1, 0]}
    return {**rows, "is_padding": [False, False, True], "answers": torch.tensor(answers), **more}


def test_one_answer_per_record():
    evaluator = AccuracyEvaluator()
    evaluator.process(batch([3, 1, 3]), {"predictions": torch.tensor([3, 2, 3])})
    assert evaluator.evaluate() == {"accuracy": 50.0}


def test_one_answer_per_text(tmp_path):
    evaluator = AccuracyEvaluator(tmp_path)
    texts = batch([1, 0, 1, 0, 1, 0], text_to_image=torch.tensor([0, 0, 1, 1, 2, 2]))
    evaluator.process(texts, {"predictions": [1, 0, 1, 1, 0, 1]})
    assert evaluator.evaluate() == {"accuracy": 75.0}
    written = json.loads((tmp_path / "answers.json").read_text())
    assert written[1:] == [{"key": "b", "predictions": [1, 1], "answers": [1, 0]}]


def test_scores_in_place_of_class_ids_are_refused():
    evaluator = AccuracyEvaluator()
    evaluator.process(batch([0, 1, 0]), {"predictions": torch.zeros(3, 2)})
    with pytest.raises(DataError, match="one class id for each answer"):
        evaluator.evaluate()

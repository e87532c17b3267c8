import json

import numpy as np
import pytest
import torch

from tests.text.vocabularies import BERT, bert
from uniloader import ConfigError, DataError, Metadata, Record, Sample
from uniloader.evaluation import MultipleChoiceEvaluator
from uniloader.loader.pipeline.plan import make_sample
from uniloader.tasks.multiple_choice import MultipleChoice
from uniloader.transforms.view import View, move_labels


def plain(question="a ?", choices=("b", "c"), answer=1, **extra):
    return Sample(record=Record(key="k", question=question, choices=choices, answer=answer, extra=extra))


def reasoned(answer, rationale):
    return plain(answer=answer, rationale_choices=["d", "e", "f"], rationale_answer=rationale)


def batch_of(*samples, **options):
    task = MultipleChoice(bert(), **options)
    rows = list(range(len(samples)))
    batch = task.collate([task.encode(sample, None) for sample in samples])
    return {**batch, "keys": rows, "indices": rows, "group_ids": rows, "is_padding": [False] * len(rows)}


def texts(batch):
    pairs = zip(batch["input_ids"].flatten(0, 1), batch["attention_mask"].flatten(0, 1), strict=True)
    return [" ".join(BERT[token] for token in ids[mask == 1]) for ids, mask in pairs]


def evaluated(batch, choices, folder=None):
    evaluator = MultipleChoiceEvaluator(folder)
    evaluator.process(batch, {"choice_scores": torch.eye(batch["choice_mask"].shape[1])[choices]})
    return evaluator.evaluate()


def test_questions_may_differ_in_their_number_of_choices():
    batch = batch_of(plain(), plain("", ["dog", "cat", "run"], "run"))
    assert texts(batch)[:4] == [
        "[CLS] a ? [SEP] b [SEP]",
        "[CLS] a ? [SEP] c [SEP]",
        "",
        "[CLS] [SEP] dog [SEP]",
    ]
    assert batch["choice_mask"].tolist() == [[True, True, False], [True] * 3]
    assert batch["answers"].tolist() == [1, 2]
    evaluator = MultipleChoiceEvaluator()
    evaluator.process(batch, {"choice_scores": [[0, 1, 9], [9, 0, 1]]})  # the first 9 is for no choice
    assert evaluator.evaluate() == {"accuracy": 50}


def test_a_rationale_is_asked_for_the_right_answer():
    batch = batch_of(reasoned(1, 2), plain())
    assert texts(batch)[3:6] == [f"[CLS] a ? c [SEP] {reason} [SEP]" for reason in "def"]
    assert (batch["answers"].tolist(), batch["question_to_image"].tolist()) == ([1, 2, 1], [0, 0, 1])
    assert batch_of(reasoned(1, 2), rationales=False)["answers"].tolist() == [1]


def test_the_joint_score_needs_both_choices_right():
    batch = batch_of(*[reasoned(1, 2)] * 4)
    assert evaluated(batch, [1, 2, 1, 0, 1, 1, 0, 2]) == {"accuracy": 75, "Q2A": 75, "QA2R": 50, "Q2AR": 25}


def test_without_labels_each_answer_gets_a_rationale_and_nothing_is_scored(tmp_path):
    batch = batch_of(reasoned(None, None), stage="test")
    assert texts(batch)[3::3] == ["[CLS] a ? b [SEP] d [SEP]", "[CLS] a ? c [SEP] d [SEP]"]
    assert evaluated(batch, [1, 0, 2], tmp_path) == {}
    (entry,) = json.loads((tmp_path / "choices.json").read_text())
    assert (entry["prediction"], entry["rationale_prediction"]) == (1, 2)
    assert entry["rationale_scores_by_answer"] == [[1, 0, 0], [0, 0, 1]]


def test_a_diverged_model_is_never_right():
    evaluator = MultipleChoiceEvaluator()
    evaluator.process(batch_of(plain(answer=0)), {"choice_scores": [[np.nan, np.nan]]})
    assert evaluator.evaluate() == {"accuracy": 0}


def test_mentions_follow_their_boxes_through_a_crop():
    record = Record(
        key="k",
        boxes=[[0, 0, 5, 5], [20, 0, 30, 10], [30, 10, 40, 20]],
        labels=[1, 1, 2],
        question="dog 1 run 2 ?",
        choices=["cat 2 dog 1", "a 2"],
        answer=0,
        extra={"named_boxes": [1, 2], "mentions": {"question": [1], "choices": [[2, 1], [2]]}},
    )
    sample = make_sample(record, Metadata(class_names=["__background__", "dog", "cat"]), None, None)
    move_labels(sample, View((20, 0, 40, 20), (20, 20)), (20, 40))
    batch = batch_of(sample)
    assert texts(batch) == [
        "[CLS] dog 0 run 2 ? [SEP] cat 1 dog 0 [SEP]",
        "[CLS] dog 0 run 2 ? [SEP] a 2 [SEP]",
    ]
    assert batch["mentions"][0, 0].tolist() == [-1, 0, 0, -1, -1, -1, -1, 1, 1, 0, 0, -1]
    assert batch["targets"][0]["boxes"].tolist() == [[0, 0, 10, 10], [10, 10, 20, 20]]


def test_a_long_question_does_not_crowd_out_the_choices():
    batch = batch_of(plain("a b c d e f", ["g", "1 2 3 4 5"]), max_length=7)
    assert texts(batch) == ["[CLS] d e f [SEP] g [SEP]", "[CLS] e f [SEP] 1 2 [SEP]"]
    with pytest.raises(ConfigError, match="Give 5 or more"):
        MultipleChoice(bert(), max_length=4)


@pytest.mark.parametrize("fields", [{"answer": 2}, {"answer": -1}, {"answer": "h"}, {"choices": []}])
def test_an_answer_must_be_among_the_choices(fields):
    with pytest.raises(DataError, match="choices"):
        batch_of(plain(**fields))

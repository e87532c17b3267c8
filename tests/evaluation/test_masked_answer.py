import json

import pytest
import torch

from tests.datasets.tsv.test_tsv import video_text
from tests.evaluation.batches import batch_of
from tests.text.vocabularies import BERT, bert, ids
from uniloader import ConfigError, DataError
from uniloader.datasets.wrappers.concat import ConcatDataset
from uniloader.evaluation import MaskedAnswerEvaluator

RANKED = "dog cat [UNK] a b c"
REFERENCES = [["dog"], ["b", "Cat"], ["b"], ["c"], ["zebra", "a dog"]]  # first, second, fifth, sixth, unknown


def scores_for(count):
    scores = torch.full((count, len(BERT)), -30.0)
    scores[:, ids(RANKED)] = torch.tensor([32.0, 16, 8, 4, 3, 1]).log()
    return scores


def evaluate(references, scores=None, padding=None, **options):
    evaluator = MaskedAnswerEvaluator(bert(), **options)
    batch = batch_of([*range(len(references))], padding=padding, references=references)
    evaluator.process(batch, {"answer_scores": scores_for(len(references)) if scores is None else scores})
    return evaluator.evaluate()


def test_any_reference_counts_and_an_unknown_one_is_wrong(tmp_path):
    assert evaluate(REFERENCES, output_dir=tmp_path) == {"top1": 20, "top5": 60, "unknown_answers": 1}
    written = json.loads((tmp_path / "masked_answers.json").read_text())
    assert [entry["rank"] for entry in written] == [1, 2, 5, None, None]
    assert written[4] == {
        "key": "4",
        "answer": "dog",
        "candidates": ["dog", "cat", "", "a", "b"],
        "token_ids": ids(RANKED)[:5],
        "probabilities": pytest.approx([32 / 64, 16 / 64, 8 / 64, 4 / 64, 3 / 64]),
        "references": ["zebra", "a dog"],
        "in_vocabulary": False,
        "rank": None,
    }


def test_filler_and_questions_without_an_answer_are_not_scored(caplog):
    scores = evaluate([["dog"], [], ["cat"], ["dog"]], padding=[False, False, False, True])
    assert scores == {"top1": 50, "top5": 100, "unknown_answers": 0}
    assert "1 of 3 questions have no answer" in caplog.text


def test_a_set_with_no_answers_gives_only_the_file(tmp_path):
    assert evaluate([[], []], output_dir=tmp_path, total=5) == {}
    written = json.loads((tmp_path / "masked_answers.json").read_text())
    assert [(entry["key"], entry["answer"], "rank" in entry) for entry in written] == [
        ("0", "dog", False),
        ("1", "dog", False),
    ]


def test_absent_questions_are_wrong_out_of_a_total():
    assert evaluate(REFERENCES, total=20) == {
        "top1": 5,
        "top5": 15,
        "unknown_answers": 1,
        "absent_questions": 15,
    }
    with pytest.raises(ConfigError, match="TOTAL is 4, but 5 questions were scored"):
        evaluate(REFERENCES, total=4)


def test_the_total_is_by_default_that_of_the_datasets(tmp_path):
    document = {"train": [{"video": "v1", "question": "a?", "answer_text": "dog"}] * 2}
    partial, whole = video_text(tmp_path, document, total=8), video_text(tmp_path, document)
    assert evaluate([["dog"]] * 2, dataset=whole)["top1"] == 100
    assert evaluate([["dog"]] * 2, dataset=partial)["top1"] == 25
    assert evaluate([["dog"]] * 2, dataset=partial, total=4)["top1"] == 50
    assert evaluate([["dog"]] * 4, dataset=ConcatDataset([whole, partial]))["top1"] == 40


def test_a_diverged_model_is_never_right():
    (scores := scores_for(2))[0, ids("dog")] = torch.nan
    assert evaluate([["dog"], ["dog"]], scores.numpy()) == {"top1": 50, "top5": 50, "unknown_answers": 0}


def test_scores_must_cover_the_vocabulary():
    with pytest.raises(DataError, match=rf"shape \(1, 9\).*each of the {len(BERT)} tokens"):
        evaluate([["dog"]], torch.zeros(1, 9))
    with pytest.raises(DataError, match='needs "references" in the batch'):
        MaskedAnswerEvaluator(bert()).process(batch_of([0]), {"answer_scores": scores_for(1)})

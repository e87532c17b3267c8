"""The answers to the open questions of a `txt_*.json`."""

import pytest

from tests.datasets.tsv.test_notes import said
from tests.datasets.tsv.test_tsv import video_text
from uniloader import ConfigError, DataError


def document(*answers, **tables):
    return {"train": [{"video": "v1", "question": "what?", **answer} for answer in answers], **tables}


@pytest.mark.parametrize(
    "tables",
    [
        {"ans2label": {"cat": 1, "2": 0}},
        {"ans2label": {"cat": "1", "2": 0.0}},
        {"vocab": ["2", "cat"]},
        {"vocab": [2, "cat"], "ans2label": None},
        {"vocab": ["x", "y"], "ans2label": {"2": 0, "cat": 1}},
    ],
)
def test_a_number_is_looked_up_unless_the_item_has_its_text(tmp_path, tables):
    items = {"answer": 1}, {"answer": 0, "answer_text": ""}, {"answer": 1, "answer_text": "dog"}, {}
    records = list(video_text(tmp_path, document(*items, **tables)))
    assert [(record.question, record.answers, record.answer, record.extra) for record in records] == [
        ("what?", ["cat"], 1, {}),
        ("what?", ["2"], 0, {"answer_text": ""}),
        ("what?", ["dog"], 1, {"answer_text": "dog"}),
        ("what?", None, None, {}),
    ]


def test_words_that_share_a_number_are_all_right(tmp_path):
    dataset = video_text(tmp_path, document({"answer": 0}, ans2label={"sofa": 0, "cat": 1, "couch": 0}))
    assert dataset[0].answers == ["sofa", "couch"]


def test_the_place_of_a_choice_is_not_looked_up(tmp_path):
    asked = document({"answer": 0, "option_0": "x", "option_1": "y"}, vocab=["cat"])
    assert video_text(tmp_path, asked)[0].answers is None
    assert "only a number" not in said(video_text, tmp_path, asked)


def test_numbers_without_a_word_are_named(tmp_path):
    asked = document({"answer": 0}, {"answer": -1}, {"answer": 1}, vocab=["cat"])
    assert [record.answers for record in video_text(tmp_path, asked)] == [["cat"], None, None]
    assert (
        f"warning: 2 items of {tmp_path}/txt.json have an answer that is only a number: -1 in train[1], "
        '1 in train[2]. For Vqa, give them an "answer_text", or add the numbers to the file\'s vocab.'
    ) in said(video_text, tmp_path, asked)
    assert "choice: 1 items of" in said(video_text, tmp_path, document({"answer": 0}))


@pytest.mark.parametrize(
    ("tables", "problem"),
    [
        ({"ans2label": ["cat"]}, '"ans2label" should be an object'),
        ({"ans2label": {"cat": 0, "dog": "one"}}, "ans2label: \"dog\" should be a number, not 'one'"),
        ({"vocab": "words.txt"}, '"vocab" should be a list'),
        ({"vocab": ["cat", None]}, "vocab[1]: expected a text"),
        ({"vocab": ["\ud800"]}, "half of a Unicode character"),
    ],
)
def test_a_broken_table_is_named_and_the_numbers_are_still_read(tmp_path, tables, problem):
    asked = document({"answer": 0}, **tables)
    assert problem in said(video_text, tmp_path, asked)
    assert [(record.answer, record.answers) for record in video_text(tmp_path, asked)] == [(0, None)]


def test_a_text_in_the_place_of_the_number_is_refused_with_its_fix(tmp_path):
    with pytest.raises(DataError, match=r"train\[0\].*not '2'.*an answer in words as \"answer_text\""):
        video_text(tmp_path, document({"answer": "2"}))
    assert video_text(tmp_path, document({"answer_text": "2"}))[0].answers == ["2"]


def test_a_total_below_the_items_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="TOTAL is 1, but the split train of .*txt.json has 2 items"):
        video_text(tmp_path, document({}, {}), total=1)

import json
from pathlib import Path

import pytest

from tests.datasets.region_files import Scene, scenes, write_vcr
from uniloader.datasets.regions.vcr import Vcr
from uniloader.utils.errors import DataError


def test_a_question(tmp_path):
    record = Vcr(**write_vcr(tmp_path, scenes(2)))[1]
    assert (record.key, record.question, record.answer) == ("train-11", "Where is cup 0 ?", 0)
    assert record.choices == ["On desk 1 .", "Outside .", "Nowhere .", "Gone ."]
    assert (record.size, record.labels.tolist()) == ((64, 128), [1, 2, 3])
    assert record.boxes.tolist() == [list(box) for box in Scene(0).boxes]
    assert Path(record.image).is_file()
    assert record.extra == {
        "rationale_choices": ["No idea", "cup 0 and desk 1 touch", "It fell", "It rains"],
        "rationale_answer": 1,
        "named_boxes": [0, 1],
        "mentions": {
            "question": [0],
            "choices": [[1], [], [], []],
            "rationale_choices": [[], [0, 1], [], []],
        },
    }


def test_a_test_file_without_images_takes_the_training_classes(tmp_path):
    train = write_vcr(tmp_path, scenes(1))["annotations"]
    test = write_vcr(tmp_path, [Scene(5, labels=["person"] * 3)], "test.jsonl")["annotations"]
    record = Vcr(test, vocabulary=train)[0]
    assert (record.answer, record.extra["rationale_answer"], record.image) == (None, None, None)
    assert (record.labels.tolist(), record.media_id) == ([3, 3, 3], "vcr/film/s5@0.jpg")


def test_missing_boxes_cost_only_their_question(tmp_path):
    dataset = Vcr(**write_vcr(tmp_path, scenes(2)))
    (tmp_path / "vcr1images/film/s10@0.json").unlink()
    with pytest.raises(DataError, match="s10@0.json"):
        dataset[0]
    assert dataset[1].key == "train-11"


@pytest.mark.parametrize(
    ("change", "message"),
    [({"question": ["Who", [3]]}, r"\[3\] is neither a word"), ({"answer_label": 4}, '"answer_label" is 4')],
)
def test_a_bad_line_is_named(tmp_path, change, message):
    path = Path(write_vcr(tmp_path, scenes(1))["annotations"])
    path.write_text("\n" + json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DataError, match=f"train.jsonl, line 2: {message}"):
        Vcr(str(path))

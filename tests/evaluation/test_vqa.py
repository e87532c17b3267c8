import csv
import json
import logging

import pytest

from tests.evaluation.batches import batch_of
from uniloader import ConfigError, DataError
from uniloader.datasets import VqaQuestions
from uniloader.evaluation import VqaEvaluator, vqa_scores
from uniloader.structures import Record, Sample
from uniloader.tasks.answers import references_of, with_references

POLLS = ("vqa2016", "vqa2021", "m4c")


def score(prediction, references, protocol="vqa2016"):
    (value,) = vqa_scores({0: prediction}, {0: references}, protocol).values()
    return value


def evaluate(records, answers, folder=None, **options):
    items = [references_of(Sample(record=record)) for record in records]
    batch = with_references(batch_of(list(range(len(items))), keys=[r.key for r in records]), items)
    evaluator = VqaEvaluator(folder, getattr(records, "metadata", None), **options)
    evaluator.process(batch, {"answers": answers})
    return evaluator.evaluate()


def dataset_of(folder, document):
    (folder / "q.json").write_text(json.dumps(document))
    return VqaQuestions(str(folder / "q.json"))


def written(folder):
    return json.loads((folder / "vqa_answers.json").read_text())


@pytest.mark.parametrize("protocol", POLLS)
def test_each_reference_is_left_out_in_turn(protocol):
    scores = [score("x", ["x"] * n + ["y"] * (10 - n), protocol) for n in range(11)]
    assert scores == [0, 30, 60, 90] + [100] * 7


@pytest.mark.parametrize(
    ("text", "normalized"),
    [
        (" Red\tand\nblue ", "red and blue"),
        ("t-shirt", "t shirt"),
        ("t-shirt - x/y", "tshirt x y"),
        ("x-y\t-z", "xy z"),
        ("1,000 x-y/z", "1000 xyz"),
        ('x;/[]"{}()=+\\_-><@`,?!y', "x y"),
        ("10:30 o'clock", "10:30 o'clock"),
        ("u.s. 2.5 .5 5.", "us 2.5 .5 5"),
        ("x" + "." * 32, "x"),
        ("None zero One ten eleven", "0 0 1 10 eleven"),
        ("The cat an owl a bat", "cat owl bat"),
        ("Dont couldnt've couldn'tve twas yall'd've", "don't couldn't've couldn't've 'twas y'all'd've"),
        ("Im Ive shes lets its well couldntve", "im ive shes lets its well couldntve"),
        ("somebody'd", "somebodyd"),
    ],
)
def test_normalisation(text, normalized):
    assert score(text, [normalized] * 10) == 100  # references that agree stay as they are


def test_only_32_full_stops_go():
    assert score("x" + "." * 33, ["x."] * 10) == 100


@pytest.mark.parametrize(
    ("prediction", "references", "expected"),
    [
        ("Yes", ["yes"] * 10, [100, 0, 100]),
        (" yes\n", ["yes"] * 10, [100, 100, 100]),
        ("Yes", ["yes"] * 9 + ["no"], [100, 100, 100]),
        ("t-shirt", ["t-shirt"] * 10, [0, 100, 100]),
        ("t-shirt", ["t-shirt"] * 9 + ["no"], [100, 100, 100]),
        ("two", ["two"] * 9 + ["no"], [0, 100, 100]),
        ("Yes", ["yes"] * 9 + ["yes "], [100, 0, 100]),
        ("x,y", ["xy"] * 9 + ["no"], [0, 0, 100]),
        ("joe's", ["joe 's"] * 9 + ["no"], [0, 0, 100]),
    ],
)
def test_where_the_protocols_differ(prediction, references, expected):
    assert [score(prediction, references, protocol) for protocol in POLLS] == expected


@pytest.mark.parametrize("protocol", POLLS)
def test_fewer_than_ten_references(protocol, caplog):
    assert [score(text, "The two", protocol) for text in ("The two", "2.", "3")] == [100, 100, 0]
    assert not caplog.records
    assert score("x", ["x", "y", "z"], protocol) == 100
    assert score("x", ["x", "x", "x", "y", "z"], protocol) == 80
    assert "1 of 1 questions have several references, but not the ten" in caplog.text


def test_equality():
    assert [score(text, ["no", "yes"], "exact") for text in ("yes", "Yes", "yes.")] == [100, 0, 0]
    assert [score(text, ["two"], "gqa") for text in ("two", " Two.", "2")] == [100, 100, 0]


@pytest.mark.parametrize(
    ("prediction", "references", "expected"),
    [
        (" Abcd", ["abcD "], 100),
        ("abcd", ["x", "abd", "ab"], 75),
        ("abcd", ["ab"], 50),
        ("abcde", ["ab"], 0),
        ("kitten", ["sitting"], 400 / 7),
        ("", [""], 100),
    ],
)
def test_anls(prediction, references, expected):
    assert vqa_scores({1: prediction}, {1: references}, "anls") == {"ANLS": pytest.approx(expected)}


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        ({}, {1: ["x"]}, "no predictions"),
        ({"1": "x"}, {1: ["x"]}, "the id '1' is not among the references, whose ids are like 1"),
        ({1: None}, {1: ["x"]}, "the prediction for 1 is None"),
        ({1: "x"}, {1: []}, r"the references of 1 are \[\]"),
        ({1: "x"}, {1: None}, "the references of 1 are None"),
        ({1: "x"}, {1: [{"answer": "x"}]}, "Give a list of one or more texts"),
    ],
)
def test_what_cannot_be_scored_is_refused(predictions, references, message):
    with pytest.raises(DataError, match=message):
        vqa_scores(predictions, references)


def test_questions_without_a_prediction_are_told(caplog):
    assert vqa_scores({1: "x"}, {1: ["x"], 2: ["y"]}) == {"accuracy": 100}
    assert "1 of 2 questions, such as 2, have no prediction" in caplog.text


def test_an_unknown_protocol():
    for use in (lambda: score("x", ["x"], "ANLS"), lambda: VqaEvaluator(protocol="ANLS")):
        with pytest.raises(ConfigError, match="Did you mean anls"):
            use()


def test_accuracy_by_answer_type(tmp_path, caplog):
    rows = [
        {"question_id": 1, "answers": ["yes"] * 10, "answer_type": "yes/no"},
        {"question_id": 2, "answers": ["yes"] * 9 + ["no"], "answer_type": "yes/no"},
        {"question_id": "03", "answers": ["2"] * 8 + ["3"] * 2, "answer_type": "number"},
        {"question_id": 4, "answers": ["red"] * 10},
        {"question_id": 5},
    ]
    dataset = dataset_of(tmp_path, {"questions": [row | {"question": "?"} for row in rows]})
    answers = ["Yes.", "no", "three", "blue", "x"]
    scores = evaluate(dataset, answers, tmp_path)
    assert scores == {"accuracy": 47.5, "accuracy_number": 60, "accuracy_yes_no": 65}
    ids = [1, 2, "03", 4, 5]
    assert written(tmp_path) == [{"question_id": i, "answer": a} for i, a in zip(ids, answers, strict=True)]
    assert "1 of 5 questions have no answers" in caplog.text
    assert evaluate(dataset, answers, protocol="anls") == {
        "ANLS": 43.75,
        "ANLS_number": 0,
        "ANLS_yes_no": 87.5,
    }


def test_gqa_scores_the_balanced_questions_and_writes_all(tmp_path, caplog):
    common = {"question": "?", "imageId": "1", "answer": "yes", "types": {"structural": "verify"}}
    dataset = dataset_of(tmp_path, {f"0{n}": common | {"isBalanced": n < 2} for n in range(3)})
    with caplog.at_level(logging.INFO, "uniloader"):
        assert evaluate(dataset, ["Yes.", "no", "no"], tmp_path) == {"accuracy": 50, "accuracy_binary": 50}
    assert "Scoring 2 answers by the PROTOCOL gqa" in caplog.text
    assert written(tmp_path) == [
        {"questionId": f"0{n}", "prediction": text} for n, text in enumerate(["yes", "no", "no"])
    ]
    assert evaluate(dataset, ["Yes.", "no", "no"], protocol="exact")["accuracy"] == 0


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"question_id": 7, "image_id": 1}, {"question_id": 7}),
        ({"image": "test/VizWiz_test_00000000.jpg"}, {"image": "VizWiz_test_00000000.jpg"}),
        ({"questionId": 7, "image": "a.png"}, {"questionId": 7}),
    ],
)
def test_a_test_set_gives_the_file_alone(tmp_path, caplog, entry, expected):
    dataset = dataset_of(tmp_path, [entry | {"question": "?"}])
    caplog.clear()
    assert evaluate(dataset, ["Milk"], tmp_path) == {}
    assert written(tmp_path) == [expected | {"answer": "Milk"}]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_records_of_any_dataset(tmp_path):
    records = [Record(key="a", answers=["Red"]), Record(key="b", answer="two")]
    assert evaluate(records, ["red.", "3"], tmp_path) == {"accuracy": 50}
    assert written(tmp_path) == [{"question_id": "a", "answer": "red."}, {"question_id": "b", "answer": "3"}]


def test_describe_gives_each_answer():
    assert VqaEvaluator().describe(batch_of([0, 1]), ["a", "b"], None) == [{"answer": "a"}, {"answer": "b"}]


@pytest.mark.parametrize("answers", ["ab", [1, 2]])
def test_answers_must_be_texts(answers):
    with pytest.raises(DataError, match="Return a text for each row"):
        VqaEvaluator().process(batch_of([0, 1]), {"answers": answers})


@pytest.mark.parametrize(
    ("protocol", "column", "expected"),
    [("m4c", "m4c", 61.254), ("vqa2016", "vqa_2016", 59.176), ("vqa2021", "vqa_2021", 49.094)],
)
def test_real_llava_on_textvqa(real_data, protocol, column, expected):
    folder = real_data / "textvqa-scores"
    files = f"{folder}/val_questions_vqa_format.json", f"{folder}/val_annotations_vqa_format.json.gz"
    dataset = VqaQuestions(*files)
    references = {record.key: record.answers for record in dataset}
    answers = [
        json.loads(line)["text"] for line in (folder / "llava-v1.5-13b.jsonl").read_text().splitlines()
    ]
    predictions = dict(zip(references, answers, strict=True))
    assert vqa_scores(predictions, references, protocol) == {"accuracy": expected}
    assert evaluate(dataset, answers, protocol=None if protocol == "m4c" else protocol) == {
        "accuracy": expected
    }
    rows = csv.DictReader((folder / "per_question_scores.csv").read_text().splitlines())
    scores = {key: score(predictions[key], references[key], protocol) for key in references}
    assert scores == {row["question_id"]: float(row[column]) for row in rows}

import json
import re
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from uniloader.cli import main
from uniloader.config.arguments import load_config
from uniloader.demo import write_chat_demo
from uniloader.demo.accuracies import accuracies_in, as_text
from uniloader.demo.scenes import COLOURS
from uniloader.engine import run_config
from uniloader.loader.run_setup import RunSetup
from uniloader.structures.record import split_media

SHORT = ["SOLVER.MAX_ITER", "8", "DATALOADER.NUM_WORKERS=0"]


@pytest.fixture(scope="module")
def cfg(tmp_path_factory):
    return load_config(write_chat_demo(tmp_path_factory.mktemp("chat") / "a: $b #c", 30, 30), [])


def records(cfg, task, split=None):
    dataset = RunSetup(cfg).task(task, split).dataset
    return [dataset[index] for index in range(len(dataset))]


def pictures(record):
    return tuple(part.image for part in split_media(record))


def centres(picture):
    """The (x, y) of each colour in the file's pixels."""
    pixels = np.asarray(Image.open(picture)).astype(int)
    places = {name: np.argwhere(np.abs(pixels - rgb).max(2) < 25) for name, rgb in COLOURS.items()}
    return {name: own.mean(0)[::-1] for name, own in places.items() if len(own) > 30}


def answer_from_pixels(question, files):
    first, *others = map(centres, files)
    if others:
        (second,) = others
        sets = {
            "both": first.keys() & second,
            "first": first.keys() - second,
            "second": second.keys() - first,
        }
        assert len(first) == len(second) == 2  # so one picture alone leaves two answers
        (colour,) = sets[question.split()[-2]]
        return colour
    if question.startswith("How many"):
        return ["one", "two", "three"][len(first) - 1]
    sides = {}
    for colour, centre in first.items():
        across, down = centre - np.mean(list(first.values()), 0)
        leads = {"left": -across, "right": across, "top": -down, "bottom": down}
        sides[colour] = max(leads, key=leads.get)
    return (sides | {side: colour for colour, side in sides.items()})[question.split()[-2]]


def test_the_conversations_have_every_form_and_true_answers(cfg):
    conversations = records(cfg, "chat")
    assert Counter(len(pictures(record)) for record in conversations) == {0: 2, 1: 14, 2: 14}
    assert {len(record.messages) for record in conversations} == {2, 6}
    for record in filter(pictures, conversations):
        texts = [message["content"][-1]["text"].strip() for message in record.messages]
        assert [answer_from_pixels(question, pictures(record)) for question in texts[::2]] == texts[1::2]


@pytest.mark.parametrize(("split", "count"), [(None, 1), ("one_picture", 1), ("two_pictures", 2)])
def test_the_questions_have_true_answers(cfg, split, count):
    for record in records(cfg, "vqa", split):
        assert len(pictures(record)) == count
        assert record.answers == [answer_from_pixels(record.question, pictures(record))]


@pytest.mark.parametrize("split", ["one_picture", "two_pictures"])
def test_held_out_pictures_are_new_and_shuffling_only_moves_them(cfg, split):
    own, shuffled = records(cfg, "vqa", split), records(cfg, "vqa", f"{split}_shuffled")
    assert [(r.question, r.answers) for r in own] == [(r.question, r.answers) for r in shuffled]
    assert sorted(map(pictures, own)) == sorted(map(pictures, shuffled))
    assert all(pictures(a) != pictures(b) for a, b in zip(own, shuffled, strict=True))

    def contents(rows):
        return {Image.open(file).tobytes() for record in rows for file in pictures(record)}

    assert contents(own).isdisjoint(contents(records(cfg, "chat") + records(cfg, "vqa")))


def test_the_seed_decides_the_data_and_the_model(tmp_path):
    def contents(name, seed):
        data = write_chat_demo(tmp_path / name, 4, 2, seed).parent / "chat_data"
        return {str(file.relative_to(data)): file.read_bytes() for file in data.rglob("*.*")}

    first, other = contents("first", 0), contents("other", 1)
    assert contents("again", 0) == first
    assert all(first[name] != other[name] for name in ("model/model.safetensors", "conversations_train.json"))


def test_the_command_ends_with_accuracies_and_a_sheet_and_its_run_answers(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("uniloader.demo.write_chat_demo", lambda folder: write_chat_demo(folder, 4, 3))
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--chat", *SHORT]) == 0
    folder, printed = tmp_path / "output/chat_demo", capsys.readouterr().out
    results = json.loads((folder / "results.json").read_text())
    assert set(results) == {"chat", "vqa"}
    for split in ("one_picture", "two_pictures"):
        own, shuffled = (results["vqa"][name]["accuracy"] for name in (split, f"{split}_shuffled"))
        assert re.search(rf"{split.replace('_', ' ')}: +{own:.1f}%, and +{shuffled:.1f}% with", printed)
    assert str(folder / "answers.png") in printed
    with Image.open(folder / "answers.png") as sheet:
        assert sheet.width > 2 * sheet.height and len(sheet.getcolors(1 << 20)) > 100
    picture = str(folder / "chat_data/images/000000000001.jpg")
    assert main(["predict", "--run", str(folder), "--task", "vqa", picture, "--text", "How many?"]) == 0
    assert set(json.loads(capsys.readouterr().out)) == {"key", "answer"}


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_answers_are_30_points_better_than_with_the_pictures_shuffled(tmp_path, seed):
    cfg = load_config(write_chat_demo(tmp_path, seed=seed), ["SEED", str(seed)])
    one, two = accuracies = accuracies_in(run_config(cfg))
    print(as_text(accuracies))
    assert (one.split, two.split) == ("one_picture", "two_pictures")
    assert one.own - one.shuffled >= 30 and two.own - two.shuffled >= 30
    assert two.own >= 60  # a model that looks at only one of the two can expect 50 at best

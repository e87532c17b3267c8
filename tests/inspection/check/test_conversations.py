"""`check` on conversations and questions."""

import json
import shutil

import pytest

from tests.inspection.chat_project import conversations, images, questions, row, write_config
from tests.inspection.check.project import check, keys_trained_on
from tests.inspection.check.test_leaks import pairs
from tests.io.video.painted import write_video
from tests.processing.chats import IMAGE, config, exchange, picture
from uniloader import Record
from uniloader.inspection.check import run
from uniloader.structures.messages import MarkerError, UnreadableMessages

FRAME = 10  # the tokens that the tiny models' template adds to one exchange


def found(result):
    return [(finding["kind"], finding["key"]) for finding in result.findings]


def chat(root, rows, **options):
    return {"t": {"TYPE": {"NAME": "Chat", **options}, "TRAIN": conversations(root, "train", rows)}}


def test_lengths_and_the_share_that_is_cut(tmp_path, tiny, capsys):
    rows = [row("a", "a" + " cat" * count, id=f"r{count}") for count in range(20)]
    rows.append(row("a" + " cat" * 39, "a", id="mute"))
    result = check(write_config(tmp_path, tiny("llava"), chat(tmp_path, rows, MAX_LENGTH=FRAME + 19)))
    file = tmp_path / "train.json"
    assert result.lengths == [
        {
            "task": "t",
            "dataset": "t.TRAIN",
            "stage": "train",
            "records": 21,
            "measured": 21,
            "with_blank_images": 0,
            "median": FRAME + 12,
            "percentile_95": FRAME + 21,
            "longest": FRAME + 41,
            "longest_at": {"key": "mute", "source": f"{file}, row 20"},
            "max_length": FRAME + 19,
            "max_tokens": None,
            "cut": 2,
            "cut_to_nothing": 1,
            "cut_at": [{"key": f"r{number}", "source": f"{file}, row {number}"} for number in (18, 19)],
            "model_limit": 2048,
            "over_model_limit": 0,
        }
    ]
    assert (result.status, found(result)) == (1, [("nothing_to_learn", "mute")])
    output = capsys.readouterr().out
    assert f"key mute ({file}, row 20): it has no text to train on in its first 29 of 51 tokens" in output
    assert (
        "Tokens for t in t.TRAIN (train), measured on 21 of 21 records:\n"
        f"  median 22, 95th percentile 31, longest 51 at key mute ({file}, row 20)\n"
        "  MAX_LENGTH 29 cuts 2 (9.5%), such as\n"
        f"    key r18 ({file}, row 18)\n"
        f"    key r19 ({file}, row 19)\n"
        "  it leaves nothing to learn in another 1 (4.8%)\n"
        "  the model takes 2,048, which 0 (0.0%) exceed\n"
    ) in output


def test_a_conversation_that_exceeds_the_models_limit_is_a_finding_unless_it_is_cut(tmp_path, tiny):
    rows = [row("a", "cat", id="short"), row("a", "a" + " cat" * 30, id="long")]
    processor = {"OPTIONS": {"model_max_length": 32}}
    file = write_config(tmp_path, tiny("llava"), chat(tmp_path, rows), PROCESSOR=processor)
    result = check(file, "--no-model")
    assert found(result) == [("too_long", "long")]
    assert result.findings[0]["message"].startswith("it has 42 tokens, and the model takes 32.")
    assert result.lengths[0]["over_model_limit"] == 1
    assert check(file, "--no-model", "TASKS.t.TYPE.MAX_LENGTH", 32).status == 0


@pytest.mark.parametrize(("flags", "measured"), [([], 2), (["--all", "DATALOADER.NUM_WORKERS", 2], 71)])
def test_markers_and_answers_are_checked_in_every_record(
    tmp_path, tiny, monkeypatch, capsys, flags, measured
):
    monkeypatch.setattr(run, "SAMPLE_SIZE", 2)
    rows = [row("a", "cat") for _ in range(70)]
    rows += [row("<image><image>a", "cat", image="gone.png"), row("a", id="unanswered")]
    rows += [row("a", "cat", id="unweighted"), row("a", "cat", "the", "dog", id="partly")]
    for own in rows[-2:]:
        own["conversations"][-1]["weight"] = 0
    result = check(write_config(tmp_path, tiny("llava"), chat(tmp_path, rows)), "--no-model", *flags)
    kinds = [("bad_markers", None), ("nothing_to_learn", "unanswered"), ("nothing_to_learn", "unweighted")]
    assert found(result) == kinds
    assert f"{tmp_path}/train.json, row 70: it marks 2 images, but has 1." in result.findings[0]["message"]
    assert result.findings[1]["source"] == f"{tmp_path}/train.json, row 71"
    assert (result.datasets[0]["turns_checked"], result.lengths[0]["measured"]) == (74, measured)
    assert ("Markers and answers were checked in every record." in capsys.readouterr().out) == (not flags)


@pytest.mark.parametrize(("loss_on", "faulty"), [("assistant", "0"), ("last", "01"), ("all", "")])
def test_what_has_nothing_to_learn_depends_on_loss_on(tmp_path, tiny, loss_on, faulty):
    chats = [exchange((IMAGE, "a")), exchange("a", "cat", "the", "dog"), exchange("a", "cat")]
    chats[1][-1]["loss"] = False
    cfg = config(tmp_path, tiny("llava"), chats, {"LOSS_ON": loss_on}, {"TEST": {}})
    findings = run.check(cfg, with_model=False).findings
    assert [(finding.kind, finding.key) for finding in findings] == [("nothing_to_learn", n) for n in faulty]


def test_faults_that_only_the_task_meets(tmp_path, tiny):
    records = [
        Record(key=0, messages=exchange("<image>a<image>", "cat"), images=[picture(0)], source="mine, row 0"),
        Record(key=1, messages=UnreadableMessages(MarkerError("it marks 3 images"))),
        Record(key=2, messages=exchange({"type": "audio"}, "cat")),
        Record(key=3),
        *(Record(key=key, messages=exchange("a", "cat")) for key in range(4, 8)),
    ]
    findings = run.check(
        config(tmp_path, tiny("llava"), records, task={"TEST": {}}), with_model=False
    ).findings
    kinds = ["bad_markers", "bad_markers", "bad_sample", "missing_field"]
    assert [(finding.key, finding.kind) for finding in findings] == [*zip("0123", kinds, strict=True)]
    assert findings[0].source == "mine, row 0"


def test_a_conversation_is_checked_although_its_pictures_are_missing(tmp_path, tiny, capsys):
    there = images(tmp_path, 0)
    rows = [row("a", "cat", id="whole", images=there), row("a", id="unanswered", image="gone.png")]
    rows.append(row("a", "cat", id="lacking", images=[*there, "gone.png", "gone.png"]))
    result = check(write_config(tmp_path, tiny("llava"), chat(tmp_path, rows)), "--no-model")
    assert found(result) == [
        ("nothing_to_learn", "unanswered"),
        ("missing_file", "unanswered"),
        ("missing_file", "lacking"),
    ]
    (figures,) = result.lengths
    assert (figures["measured"], figures["with_blank_images"]) == (2, 1)
    assert figures["longest"] - figures["median"] == 8
    assert "for 1 (50.0%), blank 448x448 images stood in for unreadable ones" in capsys.readouterr().out


def test_questions_need_answers_only_in_training_and_long_answers_are_cut(tmp_path, tiny):
    (image,) = images(tmp_path, 0)
    entries = [{"image": image, "answer": answer} for answer in ("a", "a red cat", [])]
    data = questions(tmp_path, "q", entries)
    task = {"TYPE": {"NAME": "Vqa", "MAX_LENGTH": 2}, "TRAIN": data, "TEST": {"val": data}}
    result = check(write_config(tmp_path, tiny("llava"), {"t": task}), "--no-model")
    assert found(result) == [("nothing_to_learn", "2")]
    assert result.findings[0]["source"] == f"{tmp_path}/q.json, row 2"
    assert [(f["stage"], f["measured"], [place["key"] for place in f["cut_at"]]) for f in result.lengths] == [
        ("train", 2, ["1"]),
        ("test", 3, []),
    ]


@pytest.mark.parametrize(("name", "lengths"), [("git", [5]), ("vit_gpt2", [4])])
def test_a_captioner_with_no_template_is_measured_where_it_has_tokens(tmp_path, tiny, name, lengths):
    records = [Record(key=0, image=picture(0), captions="a red cat")]
    report = run.check(config(tmp_path, tiny(name), records, "Caption"), with_model=False)
    assert (report.findings, [figures.longest for figures in report.lengths]) == ([], lengths)


def test_leaks_are_found_in_every_picture_and_video_on_both_sides(tmp_path, tiny):
    a, b, c, d, e, f, g = images(tmp_path, *range(7))
    for name, frames in (("seen", 6), ("other", 30), ("own", 60)):
        write_video(tmp_path / f"{name}.mp4", frames)
    shutil.copy(tmp_path / c, tmp_path / "copy.png")
    shutil.copy(tmp_path / "seen.mp4", tmp_path / "copy.mp4")
    test = [row("a", "cat", id="held", images=[a, b, c], videos=["other.mp4", "seen.mp4"])]
    train = [
        row("a", "cat", id="clean", images=[d, e], videos=["own.mp4"]),
        row("a", "cat", id="twice", images=[d, b, b]),
        row("a", "cat", id="third", images=[d, e, "copy.png"]),
        row("a", "cat", id="video", images=[d], videos=["own.mp4", "copy.mp4"]),
        row("a", "cat", id="asked", images=[e, f]),
    ]
    tasks = chat(tmp_path, train)
    tasks["t"]["TEST"] = {"val": conversations(tmp_path, "val", test)}
    tasks["q"] = {
        "TYPE": "Vqa",
        "TRAIN": questions(tmp_path, "q", [{"image": name, "answer": "a"} for name in (g, g, c)]),
        "TEST": {"val": questions(tmp_path, "qv", [{"image": f, "answer": "a"}])},
    }
    file = write_config(tmp_path, tiny("qwen_vl"), tasks, TASK_DEFAULTS={"BATCH_SIZE": 1})
    result = check(file, "--no-model", "--leaks")
    assert pairs(result) == [
        ("2", "held", "identity"),
        ("asked", "0", "identity"),
        ("third", "held", "content"),
        ("twice", "held", "identity"),
        ("video", "held", "content"),
    ]
    files = {finding["key"]: (finding["file"], finding["evaluation_file"]) for finding in result.findings}
    assert files["third"] == (str(tmp_path / "copy.png"), str(tmp_path / c))
    assert keys_trained_on(file, 8, "EXCLUDE", result.exclusions) == {"t": {"clean"}, "q": {"0", "1"}}


def test_real_conversations_whose_pictures_are_elsewhere(tmp_path, real_data):
    lines = (real_data / "llava-mix1k/llava_v1_5_mix1k.jsonl").read_text().splitlines()[:40]
    tasks = chat(tmp_path, [*map(json.loads, lines)], MAX_LENGTH=512)
    result = check(write_config(tmp_path, real_data / "vlm-configs/qwen2.5-vl", tasks), "--no-model")
    assert [kind for kind, _ in found(result)] == ["missing_file"] * 40 + ["no_batch"]
    assert (result.lengths[0]["measured"], result.lengths[0]["with_blank_images"]) == (40, 40)

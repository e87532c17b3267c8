"""`check` on tasks that pack, or that sort by length."""

from collections import Counter

import pytest

from tests.inspection.chat_project import conversations, images, row, write_config
from tests.inspection.check.project import check, load
from tests.inspection.check.test_conversations import FRAME, found
from tests.processing.chats import config, picture
from uniloader import MODELS, SAMPLERS, Record, build_train_loader
from uniloader.inspection.check import run
from uniloader.modeling import HuggingFaceModel
from uniloader.samplers import MixtureSampler


@SAMPLERS.register()
class CheckedMixture(MixtureSampler):
    pass


@MODELS.register()
class MaskingModel(HuggingFaceModel):
    """For the task `masked` it adds a mask of ones, with which the samples of a row see each other."""

    def forward(self, task, batch):
        inputs = batch["inputs"]
        mask = {"attention_mask": inputs["input_ids"] * 0 + 1} if task == "masked" else {}
        return super().forward(task, batch | {"inputs": inputs | mask})


def of_length(tokens, key, **fields):
    return row("a", "a" + " cat" * (tokens - FRAME - 2), id=key, **fields)


def packed(root, rows, kind="Chat", **pack):
    return {"TYPE": kind, "TRAIN": conversations(root, "train", rows), "PACK": pack, "BATCH_SIZE": 1}


@pytest.mark.parametrize(
    ("sampler", "passes"),
    [
        ("ShuffleSampler", [2, 2]),
        ({"NAME": "MixtureSampler", "WEIGHTS": [1, 1]}, [4, 4 / 3]),
        ({"NAME": "CheckedMixture", "WEIGHTS": [1, 0]}, [8, 0]),
    ],
)
def test_the_plan_has_the_fill_and_the_samples_that_the_loader_gives(tmp_path, tiny, capsys, sampler, passes):
    # 2 rows of 4 short ones, and 6 rows of one long one.
    lengths = {"short": [16] * 8, "long": [40] * 6}
    data = [
        conversations(tmp_path, name, [of_length(tokens, f"{name} {n}") for n, tokens in enumerate(own)])
        for name, own in lengths.items()
    ]
    task = {"TYPE": "Chat", "TRAIN": data, "PACK": {"MAX_TOKENS": 64}, "SAMPLER": sampler}
    file = write_config(tmp_path, tiny("llama"), {"t": task}, SOLVER={"MAX_ITER": 8})
    result = check(file, "--no-model")
    with build_train_loader(load(file)) as loader:
        given = Counter(key.split()[0] for _ in range(8) for key in next(loader)[1]["keys"])
    assert [own["passes"] for own in result.datasets] == pytest.approx(passes)
    assert [given["short"] / 8, given["long"] / 6] == pytest.approx(passes)
    assert (result.status, result.plan["tasks"]["t"]["samples"]) == (0, given.total())
    rows = 8 if passes[1] else 2
    assert result.plan["tasks"]["t"]["packing"] == {
        "max_tokens": 64,
        "max_images": None,
        "rows_per_pass": rows,
        "fill": (8 * 16 + 6 * 40) / (8 * 64),
        "samples_per_row": 14 / 8,
    }
    assert f"Task t packs: a pass has {rows} rows of 64 tokens, 71.9% full" in capsys.readouterr().out


def test_the_weights_of_a_sampler_that_sorts_are_shares_of_samples(tmp_path, tiny):
    data = [
        conversations(tmp_path, f"d{n}", [of_length(14 + k, f"{n}{k}") for k in range(n)]) for n in (2, 6)
    ]
    task = {"TYPE": "Chat", "TRAIN": data, "SAMPLER": {"NAME": "LengthGroupSampler", "WEIGHTS": [3, 1]}}
    result = check(write_config(tmp_path, tiny("llama"), {"t": task}, SOLVER={"MAX_ITER": 12}), "--no-model")
    assert [own["passes"] for own in result.datasets] == pytest.approx([9, 1])
    assert (result.plan["tasks"]["t"]["samples"], result.plan["tasks"]["t"]["packing"]) == (24, None)


def test_a_model_that_leaks_is_a_finding_of_that_task_alone(tmp_path, tiny):
    task = packed(tmp_path, [of_length(16, "sound"), row("a", id="unanswered")], MAX_TOKENS=64)
    path = {"PATH": str(tiny("llama"))}
    keys = {"MODEL": {"NAME": "MaskingModel", **path}, "PROCESSOR": path}
    result = check(file := write_config(tmp_path, None, {"masked": task, "apart": task}, **keys))
    assert result.status == 1
    assert [(finding["kind"], finding["tasks"]) for finding in result.findings] == [
        ("nothing_to_learn", ["masked"]),
        ("nothing_to_learn", ["apart"]),
        ("cannot_pack", ["masked"]),
    ]
    assert "with its neighbour in the row" in result.findings[-1]["message"]
    unguarded = check(file, "TASKS.masked.PACK.CHECK", "false")
    assert {kind for kind, _ in found(unguarded)} == {"nothing_to_learn"}


def test_a_row_cuts_in_training_and_not_in_a_test(tmp_path, tiny, capsys):
    rows = [of_length(20, "fits"), of_length(40, "cut"), row("a" + " cat" * 39, "a", id="mute")]
    task = packed(tmp_path, rows, {"NAME": "Chat", "MAX_LENGTH": 100}, MAX_TOKENS=32)
    task["TEST"] = {"val": task["TRAIN"]}
    result = check(write_config(tmp_path, tiny("llama"), {"t": task}), "--no-model")
    names = "stage", "max_tokens", "longest", "cut", "cut_to_nothing"
    assert [[own[name] for name in names] for own in result.lengths] == [
        ["train", 32, FRAME + 41, 1, 1],
        ["test", None, FRAME + 41, 0, 0],
    ]
    assert found(result) == [("nothing_to_learn", "mute")]
    assert "Raise PACK.MAX_TOKENS" in result.findings[0]["message"]
    assert (
        "MAX_LENGTH 100 or PACK.MAX_TOKENS 32 cuts 1 (33.3%), such as\n    key cut" in capsys.readouterr().out
    )


def test_a_caption_is_measured_before_its_row_cuts_it(tmp_path, tiny):
    records = [Record(key=n, image=picture(0), captions="a" + " cat" * n) for n in (1, 40)]
    task = {"PACK": {"MAX_TOKENS": 32}, "BATCH_SIZE": 1}
    cfg = config(tmp_path, tiny("llava"), records, {"NAME": "Caption", "PROMPT": "a"}, task | {"TEST": {}})
    (figures,) = run.check(cfg, with_model=False).lengths
    assert (figures.longest, [place["key"] for place in figures.cut_at]) == (FRAME + 4 + 42, ["40"])


def test_what_measuring_has_found_is_reported_for_records_outside_the_sample(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(run, "SAMPLE_SIZE", 0)
    (image,) = images(tmp_path, 0)
    rows = [row("a", "cat", id=f"has {n}", images=[image] * n) for n in (1, 3, 2)]
    task = packed(
        tmp_path, [*rows, row("a", "cat", id="lost", image="gone.png")], MAX_TOKENS=256, MAX_IMAGES=2
    )
    task["TRAIN"] = [conversations(tmp_path, "first", [of_length(16, "text")]), task["TRAIN"]]
    result = check(write_config(tmp_path, tiny("qwen_vl"), {"t": task}), "--no-model")
    assert found(result) == [("too_many_images", "has 3"), ("bad_sample", "lost")]
    crowded = result.findings[0]
    assert (crowded["dataset"], crowded["source"]) == ("t.TRAIN.1", f"{tmp_path}/train.json, row 1")
    assert crowded["message"].startswith("it has 3 images or frames, and PACK.MAX_IMAGES is 2.")

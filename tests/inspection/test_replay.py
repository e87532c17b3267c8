import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tests.inspection.recorded_runs import Run, samples_of
from uniloader.cli import main
from uniloader.engine.reporting.history import Checksums

TWO_RANKS = """
import json, sys
from uniloader.engine import default_argument_parser
from uniloader.engine import launch
from uniloader.engine.run import run_arguments

def attempts(command_lines):
    for arguments in command_lines:
        run_arguments(default_argument_parser().parse_args(arguments))

if __name__ == "__main__":
    launch(attempts, 2, args=[json.loads(sys.argv[1])])
"""


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


def test_two_ranks_that_are_resumed_with_other_weights_killed_and_resumed_with_other_tasks(run):
    run.document["DATALOADER"]["ACCUM_STEPS"] = 2
    run.document["SOLVER"]["MAX_ITER"] = 22
    attempts = [
        run.arguments("first", "SOLVER.MAX_ITER", 8)[1:],
        run.arguments("second", "TASKS.mlm.WEIGHT", 5, "MODEL.KILL_AT", 19)[1:],
    ]
    script = run.folder / "two_ranks.py"
    script.write_text(TWO_RANKS)
    ended = subprocess.run([sys.executable, script, json.dumps(attempts)], capture_output=True, text=True)
    assert ended.returncode != 0
    assert (run.folder / "second" / "18-1-1.pt").exists(), ended.stderr
    for step in range(16, 19):  # after the last checkpoint
        assert [len(batches) for batches in run.check("second", step)["ranks"].values()] == [2, 2]
    assert run.replay(19) == 2

    run.document["TASKS"] = {"mlm": {"TYPE": "MaskedLM"}, "graphs": {"TYPE": "SceneGraph"}}
    run.train("third", "DATALOADER.ACCUM_STEPS", 1, "TASK_DEFAULTS.TRANSFORMS.0.SIZE", 24)

    for file in (*run.output.glob("*.pth"), run.output / "config.yaml", run.config):
        file.unlink()
    run.output = run.output.rename(run.folder / "moved")
    names = ["first"] * 8 + ["second"] * 8 + ["third"] * 6
    tasks = [run.check(name, step)["task"] for step, name in enumerate(names)]
    assert tasks[8:16].count("mlm") >= 6
    assert "graphs" in tasks[16:]
    run.check("second", 17, "--attempt", 2)
    assert list(run.tensors(9, "--rank", 1)["ranks"]) == [1]

    (run.output / "history" / "0002" / "rank1.bin").unlink()
    assert not run.tensors(9)["verified"]


def test_the_parameters_lead_from_the_source_to_the_pixels(run):
    run.train("first", "TASK_DEFAULTS.TRANSFORMS", "[{NAME: RandomCrop, SIZE: 32}, RandomFlip]")
    flips = set()
    for step in range(3):
        (entry,) = run.check("first", step)["ranks"][0]
        for image, sample in zip(entry["batch"]["images"], entry["samples"], strict=True):
            crop, flipped = sample["views"][0]["window"], sample["views"][-1]["flipped"]
            expected = np.array(Image.open(sample["media"]).crop(crop))
            assert np.array_equal(image.permute(1, 2, 0), expected[:, ::-1] if flipped else expected)
            assert sample["source"] == f"{run.listing}, row {sample['index']}"
            flips.add(flipped)
    assert flips == {False, True}


def test_shares_that_follow_the_losses(run):
    run.train("first", "DATALOADER.MIXER", "{NAME: LossMixer, PERIOD: 2, DELAY: 2}", "SOLVER.MAX_ITER", 18)
    assert [run.check("first", step)["task"] for step in range(18)].count("caption") > 11


def test_a_failed_step_is_kept_and_then_skipped(run, capsys):
    assert main(run.arguments("first", "MODEL.NAN_AT", 5)) == 2
    assert "At step 5 the losses" in capsys.readouterr().err
    run.check("first", 5)
    run.train("second", "DATALOADER.SKIP_STEPS", "[5]", "SOLVER.MAX_ITER", 7)
    assert run.replay(5) == 2
    assert "skipped in attempt 2" in capsys.readouterr().err
    run.check("first", 5, "--attempt", 1)
    run.check("second", 6)


def test_an_attempt_overrides_only_the_steps_that_it_does(run, capsys):
    assert main(run.arguments("first", "SOLVER.MAX_ITER", 9, "MODEL.NAN_AT", 7)) == 2
    assert main(run.arguments("failed", "MODEL.NAN_AT", 4, "TASK_DEFAULTS.TRANSFORMS.0.SIZE", 16)) == 2
    run.check("failed", 4)
    run.train("second", "SEED", 5, "TASK_DEFAULTS.TRANSFORMS.0.SIZE", 24)
    run.check("second", 5)
    run.check("first", 6)
    assert "Attempt 3 went back to step 4" in capsys.readouterr().out


def test_substitutes_are_those_of_the_run_although_the_file_has_been_mended(run):
    intact = run.image_files[3].read_bytes()
    run.image_files[3].write_bytes(b"broken")
    run.train("first", "TASKS.mlm", "null")
    run.image_files[3].write_bytes(intact)
    samples = [sample for step in range(6) for sample in samples_of(run.check("first", step))]
    assert sum(sample["is_substitute"] for sample in samples) == 2


def test_a_file_that_failed_only_for_a_while(run):
    intact = run.image_files[3].read_bytes()
    run.image_files[3].write_bytes(b"broken")

    def mend(module, inputs):
        if (run.output / "bad_samples.jsonl").exists():
            run.image_files[3].write_bytes(intact)

    with torch.nn.modules.module.register_module_forward_pre_hook(mend):
        run.train("first", "TASKS.mlm", "null")
    samples = [sample for step in range(6) for sample in samples_of(run.check("first", step))]
    assert sum(sample["is_substitute"] for sample in samples) == 1
    assert "3" in [sample["key"] for sample in samples]


def test_a_record_that_crashed_its_worker_is_left_out_again(run):
    marker = run.image_files[2].with_name("2.png.crashes")
    marker.touch()
    run.train("first", "TASKS.mlm", "null", "DATALOADER.NUM_WORKERS", 1)
    marker.unlink()
    replays = [run.check("first", step) for step in range(6)]
    faults = [fault for replayed in replays for fault in replayed["ranks"][0][0]["faults"]]
    assert {(fault["dataset_index"], fault["blamed"]) for fault in faults} == {(2, True)}


def edit_rows(run, edit):
    run.listing.write_text(json.dumps(edit(json.loads(run.listing.read_text()))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run, file: edit_rows(run, lambda rows: rows[1:]), "has changed"),
        (lambda run, file: edit_rows(run, lambda rows: [r | {"captions": ["x"]} for r in rows]), "tokens"),
        (lambda run, file: Image.open(file).rotate(180).save(file), "the pixels differ"),
        (lambda run, file: file.unlink(), "a record fails that could be loaded then"),
    ],
)
def test_changed_data_is_refused_unless_forced(run, capsys, change, message):
    run.train("first")
    change(run, run.image_files[samples_of(run.tensors(2))[0]["index"]])
    assert run.replay(2) == 2
    assert message in capsys.readouterr().err
    assert not list(run.output.glob("*.html"))
    assert not run.tensors(2, "--force")["verified"]
    assert "This is not what the run saw" in capsys.readouterr().out


def test_data_that_has_moved_is_named_by_an_override(run):
    run.train("first")
    moved = shutil.move(run.listing, run.folder / "elsewhere.json")
    run.check("first", 1, "DATASETS.images.FILE", moved)


def test_a_users_own_values_are_saved_in_a_form_that_loads_safely(run):
    run.document["TASKS"] = {"odd": {"TYPE": "OddValues"}}
    run.train("first")
    batch = run.tensors(0)["ranks"][0][0]["batch"]
    received = torch.load(run.folder / "first" / "0-0-0.pt", weights_only=False)[1]
    assert batch["score"].tolist() == received["score"].tolist()
    assert batch["path"] == [repr(path) for path in received["path"]]


def test_mistakes_get_a_message(run, capsys):
    def refusal(*arguments):
        assert run.replay(*arguments) == 2
        return capsys.readouterr().err

    assert "has no history" in refusal(0)
    run.train("first")
    assert "attempt 1 did 0 to 5" in refusal(6)
    assert "attempt 1 did 0 to 5" in refusal(-1)
    assert "not in attempt 3" in refusal(0, "--attempt", 3)
    assert "rank 1 does not exist" in refusal(0, "--rank", 1)
    assert "ends in .html" in refusal(0, "--output", run.folder / "step.png")
    assert "cannot write" in refusal(0, "--output", run.listing / "step.pt")

    attempt = run.output / "history" / "0001"
    (attempt / "rank0.bin").write_bytes((attempt / "rank0.bin").read_bytes()[:-3])
    assert "attempt 1 did 0 to 4" in refusal(5)
    (attempt / "attempt.json").write_text('{"version": 2}')
    assert "Upgrade uniloader" in refusal(0)
    (attempt / "attempt.json").write_text("[")
    assert "attempt.json cannot be read" in refusal(0)
    assert main(["preview", "--config-file", str(run.config), "--samples", "0"]) == 2


def test_checksums_allow_for_rounding_and_take_any_batch():
    images = torch.randn(256, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    checksums, one_changed = Checksums.of({"images": images}), images.clone()
    one_changed[7] += 0.2
    assert checksums.differences(Checksums.of({"images": images.nextafter(2 * images)})) == []
    assert checksums.differences(Checksums.of({"images": one_changed})) == ["pixels"]
    odd = {"images": images, 3: torch.eye(2).long().to_sparse(), "none": torch.empty(0, 3, 2, 2)}
    assert Checksums.of(odd) == checksums
    assert Checksums.of((images, 1)) == Checksums.of({})


def test_checksums_cover_a_processors_inputs_except_in_a_first_release_history():
    inputs = {"input_ids": torch.arange(6).view(2, 3), "pixel_values": torch.arange(24.0).view(4, 6)}
    checksums = Checksums.of({"inputs": inputs})
    for name, part in ("input_ids", "tokens, labels or sizes"), ("pixel_values", "pixels"):
        assert checksums.differences(Checksums.of({"inputs": {**inputs, name: inputs[name] + 1}})) == [part]
    assert Checksums.of({"inputs": inputs}, with_inputs=False) == Checksums.of({})

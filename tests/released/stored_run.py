"""What a user does with the stored run, which stopped halfway. `run.yaml` is its config."""

import json
import lzma
import shutil
import struct
from unittest import mock

import torch

from tests.released.streams import HERE, bad_samples, summarise_batch
from tests.released.summary import summarise
from uniloader.cli import main

STORED = HERE / "stored"
STORED_STEPS = 8
BEST, LAST = "model_best.pth", "model_0000007.pth"  # the same bytes, so they are stored once
HISTORY_ROW = "<IhIIIf"


def placeholders(data, run):
    return {b"<data>": bytes(data), b"<run>": bytes(run), b"<released>": bytes(HERE)}


def on_the_cpu():
    return mock.patch("torch.cuda.is_available", lambda: False)


def unpacked(data, folder):
    """The run as the release would have left it in `folder`."""
    run = shutil.copytree(STORED / "run", folder / "run")
    for file in [file for file in run.rglob("*") if file.is_file()]:
        content = file.read_bytes()
        if file.suffix == ".xz":
            file.with_suffix("").write_bytes(lzma.decompress(content))
        elif file.suffix in (".yaml", ".jsonl"):
            for placeholder, path in placeholders(data, run).items():
                content = content.replace(placeholder, path)
            file.write_bytes(content)
    shutil.copy(run / LAST, run / BEST)
    return run


def resumed(run):
    _train(run, "--resume")
    history = struct.iter_unpack(HISTORY_ROW, (run / "history/0002/rank0.bin").read_bytes())
    metrics = [json.loads(line) for line in (run / "metrics.json").read_text().splitlines()]
    weights = torch.load(run / "model_final.pth", weights_only=True)["model"]
    return {
        "history": [list(row) for row in history],
        "bad_samples": bad_samples(run),
        "metrics": [{name: value for name, value in line.items() if "time" not in name} for line in metrics],
        "best": json.loads((run / "best.json").read_text()),
        "weights": {name: _weight_summary(values) for name, values in weights.items()},
    }


def evaluated(run, *overrides):
    (run / "results.json").unlink()
    _train(run, "--eval-only", *overrides)
    return json.loads((run / "results.json").read_text())


def replayed(run):
    """Without --force, the command refuses a step that disagrees with the run's checksums."""
    steps = {}
    for step in range(STORED_STEPS):
        assert main(["replay", "--run", str(run), "--step", str(step), "--output", str(run / "step.pt")]) == 0
        content = torch.load(run / "step.pt", weights_only=True)
        last = content["ranks"][0][-1]
        steps[str(step)] = {
            **{key: content[key] for key in ("version", "step", "attempt", "task", "verified")},
            "batch": summarise_batch(last["batch"], run),
            "samples": summarise([_without(sample, "source", "media") for sample in last["samples"]], run),
            "faults": [
                _without(fault, "error") for batch in content["ranks"][0] for fault in batch["faults"]
            ],
        }
    return steps


USES = {"resumed": resumed, "replayed": replayed}


def _train(run, *arguments):
    with on_the_cpu():
        assert main(["train", "--config-file", str(run / "config.yaml"), *arguments]) == 0


def _weight_summary(values):
    """The mean size, and a mean that also depends on the order."""
    values = values.double().flatten()
    ramp = torch.linspace(-1, 2, len(values), dtype=torch.float64)
    return [round(value.mean().item(), 5) for value in (values.abs(), values * ramp)]


def _without(entries, *keys):
    return {key: value for key, value in entries.items() if key not in keys}

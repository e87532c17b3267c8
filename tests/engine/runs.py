"""Running the toy config, in this process and as real commands."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from uniloader import get_cfg
from uniloader.engine import DefaultTrainer, HookBase, default_setup

ROOT = Path(__file__).parents[2]
TOY = str(Path(__file__).with_name("toy.yaml"))
NOISY = ("MODEL.NOISY", "true")


def toy_cfg(folder, *overrides):
    cfg = get_cfg()
    cfg.merge_from_file(TOY)
    cfg.merge_from_list(["OUTPUT_DIR", str(folder), "DATALOADER.NUM_WORKERS", "0", *overrides])
    return cfg


def start(folder, *arguments, env=None, launcher=(), config=TOY, **options):
    command = [sys.executable, *launcher, ROOT / "tools/train_net.py", "--config-file", config]
    return subprocess.Popen(
        [*map(str, command), *map(str, arguments), "OUTPUT_DIR", str(folder)],
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def finish(process, status=0):
    """Wait for the command, and check its status and that it left no process behind."""
    out, err = process.communicate(timeout=300)
    assert status is None or process.returncode == status, out + err
    deadline = time.monotonic() + 10
    while (left := members_of_session(process.pid)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left
    return out, err


def train(folder, *arguments, status=0, **options):
    return finish(start(folder, *arguments, **options), status)


def members_of_session(leader):
    members = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, session = file.read_text().rpartition(")")[2].split()[:4]
        except OSError:  # it has just ended
            continue
        if int(session) == leader and state != "Z":
            members.append(int(file.parent.name))
    return members


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def steps_seen(folder):
    """{step: (task, the global batch's keys)}, of each step's last attempt."""
    slices = {}
    for line in lines_of(folder / "seen.jsonl"):
        slices.setdefault(line["step"], {})[line["rank"]] = line
    return {
        step: (ranks[0]["task"], [key for r in sorted(ranks) for key in ranks[r]["keys"]][:12])
        for step, ranks in slices.items()
    }


def weights(folder, name="model_final.pth"):
    return torch.load(folder / name, weights_only=True)["model"]


def results(folder):
    return json.loads((folder / "results.json").read_text())


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


class StopAt(HookBase):
    def __init__(self, step):
        self.step = step

    def before_step(self):
        if self.trainer.iter == self.step:
            raise KeyboardInterrupt


def trainer_of(cfg, *hooks):
    default_setup(cfg)
    trainer = DefaultTrainer(cfg)
    trainer.register_hooks(hooks)
    return trainer


def interrupt(cfg, step):
    with pytest.raises(KeyboardInterrupt):
        trainer_of(cfg, StopAt(step)).train()

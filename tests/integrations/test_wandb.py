"""With the real package, offline: what it stores is what `wandb sync` would send."""

import json
import struct
import sys

import pytest

from tests.engine.runs import NOISY, assert_same_weights, interrupt, toy_cfg, train, trainer_of, weights
from uniloader import ConfigError
from uniloader.engine import run_config

ON = ("HOOKS", "[{NAME: WandbWriter, PROJECT: toys, RUN_NAME: first, TAGS: [small]}]")
SHORT = ("SOLVER.MAX_ITER", "9", "TEST.EVAL_PERIOD", "4")
BLOCK, HEADER = 32768, 7


@pytest.fixture(autouse=True)
def private_wandb(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    yield
    wandb.teardown()


def records(file):
    """The file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pieces = file.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if (left := -position % BLOCK) in range(1, HEADER):
            position += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + HEADER : (position := position + HEADER + size)]
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def attempts(folder):
    """The run record, the rows and the exit code of each start, oldest first."""
    found = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        stored = list(records(file))
        run, end = (next(getattr(r, kind) for r in stored if r.HasField(kind)) for kind in ("run", "exit"))
        items = (r.history.item for r in stored if r.HasField("history"))
        rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in row} for row in items]
        found.append((run, rows, end.exit_code))
    return found


def test_losses_and_scores_come_at_their_steps_without_credentials(tmp_path, monkeypatch):
    secret = ("STORAGE.PROFILES.mine", "{secret: hunter2, endpoint_url: 'http://me:hunter2@127.0.0.1'}")
    monkeypatch.setattr(sys, "argv", ["train.py", *secret])
    trainer = trainer_of(toy_cfg(tmp_path, *ON, *SHORT, *NOISY, *secret))
    trainer.train()
    ((run, rows, exit_code),) = attempts(tmp_path)
    assert (run.project, run.display_name, list(run.tags), exit_code) == ("toys", "first", ["small"], 0)
    assert {item.key: json.loads(item.value_json) for item in run.config.update}["SOLVER"]["MAX_ITER"] == 9
    for name, steps in {"total_loss": range(9), "one_loss/val/error": [3, 7, 8]}.items():
        sent = [(row[name], row["iteration"]) for row in rows if name in row]
        assert sent == trainer.storage.history(name).values() and [step for _, step in sent] == list(steps)
    files = [file for file in (tmp_path / "wandb").rglob("*") if file.is_file()]
    assert not [file for file in files if b"hunter2" in file.read_bytes()]
    run_config(toy_cfg(tmp_path / "without", *SHORT, *NOISY))
    assert_same_weights(weights(tmp_path), weights(tmp_path / "without"))


def test_a_resume_goes_on_in_the_same_run_and_a_fresh_start_in_another(tmp_path):
    cfg = toy_cfg(tmp_path, *ON, *SHORT)
    interrupt(cfg, 7)
    run_config(cfg, resume=True)
    run_config(cfg)
    stopped, resumed, fresh = found = attempts(tmp_path)
    assert stopped[0].run_id == resumed[0].run_id != fresh[0].run_id
    steps = [([row["iteration"] for row in rows], exit_code) for _, rows, exit_code in found]
    assert steps == [([*range(7)], 1), ([5, 6, 7, 8], 0), ([*range(9)], 0)]


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match=r"HOOKS.*'uniloader\[wandb\]'"):
        patch.setitem(sys.modules, "wandb", None)
        trainer_of(toy_cfg(tmp_path, *ON))


def test_what_wandb_refuses_is_a_message(tmp_path):
    with pytest.raises(ConfigError, match="HOOKS: W&B cannot start .*a/b"):
        run_config(toy_cfg(tmp_path, "HOOKS", "[{NAME: WandbWriter, PROJECT: a/b}]"))


@pytest.mark.slow
def test_two_ranks_with_workers_make_one_run(tmp_path):
    train(tmp_path, "--num-gpus", "2", "HOOKS", "[WandbWriter]", *SHORT)
    ((_, rows, exit_code),) = attempts(tmp_path)
    assert ([row["iteration"] for row in rows], exit_code) == ([*range(9)], 0)

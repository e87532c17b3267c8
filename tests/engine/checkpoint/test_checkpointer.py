import json
import os

import pytest
import torch

from tests.engine.runs import (
    NOISY,
    assert_same_weights,
    interrupt,
    steps_seen,
    toy_cfg,
    trainer_of,
)
from uniloader import ConfigError, DataError
from uniloader.engine import Checkpointer, run_config


def test_the_best_checkpoint_survives_a_resume(tmp_path):
    best = ("TEST.EVAL_PERIOD", "3", "TEST.BEST_METRIC", "one_loss/val/error", "TEST.BEST_MODE", "max")
    interrupt(toy_cfg(tmp_path, *best), 16)
    before = json.loads((tmp_path / "best.json").read_text())
    last = run_config(toy_cfg(tmp_path, *best), resume=True)
    assert json.loads((tmp_path / "best.json").read_text()) == before
    assert before["value"] > last["one_loss"]["val"]["error"]
    scored = run_config(toy_cfg(tmp_path, "MODEL.WEIGHTS", str(tmp_path / "model_best.pth")), eval_only=True)
    assert scored["one_loss"]["val"]["error"] == before["value"]


def test_pruning_counts_the_files_of_earlier_attempts(tmp_path):
    interrupt(toy_cfg(tmp_path, "SOLVER.KEEP_CHECKPOINTS", "2"), 11)
    (tmp_path / ".model_0000014.pth.1234.partial").write_bytes(b"cut short")
    run_config(toy_cfg(tmp_path, "SOLVER.KEEP_CHECKPOINTS", "2"), resume=True)
    assert sorted(p.name for p in tmp_path.glob("*model_0*")) == ["model_0000014.pth", "model_0000019.pth"]


def test_a_resume_refuses_what_does_not_fit(tmp_path):
    interrupt(toy_cfg(tmp_path), 6)
    for options, message in [
        (("MODEL.WIDTH", "2"), "other shapes"),
        (NOISY, "are missing"),
        (("SOLVER.OPTIMIZER", "SGD"), "trained with AdamW"),
    ]:
        with pytest.raises(ConfigError, match=message):
            run_config(toy_cfg(tmp_path, *options), resume=True)
    with pytest.raises(DataError, match="ACCEPT_CHANGED_DATA"):
        run_config(toy_cfg(tmp_path, "TASK_DEFAULTS.TRAIN.SIZE", "50"), resume=True)
    (tmp_path / "model_0000004.pth").write_bytes(b"damaged")
    with pytest.raises(DataError, match="model_0000004.pth is damaged"):
        run_config(toy_cfg(tmp_path), resume=True)


def test_a_version_1_checkpoint_resumes(tmp_path):
    """The file was saved after step 9 of the toy config. Never regenerate it."""
    stored = os.path.join(os.path.dirname(__file__), "checkpoint_version_1.pth")
    (tmp_path / "old").mkdir()
    (tmp_path / "old/last_checkpoint").write_text(stored)
    trainer = trainer_of(toy_cfg(tmp_path / "old"))
    trainer.resume_or_load()
    assert_same_weights(trainer.model.state_dict(), torch.load(stored, weights_only=True)["model"])
    assert trainer.optimizer.state[trainer.model.stem.weight]["step"] == 10
    trainer.train()
    run_config(toy_cfg(tmp_path / "new"))
    assert steps_seen(tmp_path / "old") == {k: v for k, v in steps_seen(tmp_path / "new").items() if k >= 10}


@pytest.mark.parametrize("prefix", ["", "module."])
def test_bare_weights_load_from_a_file_of_any_name(tmp_path, prefix):
    saved, model = torch.nn.Linear(2, 3).state_dict(), torch.nn.Linear(2, 3)
    torch.save({prefix + name: value for name, value in saved.items()}, tmp_path / "weights.bin")
    Checkpointer(model).load(str(tmp_path / "weights.bin"), checkpointables=[])
    assert_same_weights(model.state_dict(), saved)

import pytest

from tests.engine.runs import steps_seen, toy_cfg, trainer_of
from uniloader import ConfigError
from uniloader.engine import run_config


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("SOLVER.LR_SCHEDULE", "linear", "SOLVER.WARMUP_ITERS", "0"), [1, 0.75, 0.5, 0.25]),
        (("SOLVER.LR_SCHEDULE", "cosine", "SOLVER.WARMUP_ITERS", "0"), [1, 0.85355, 0.5, 0.14645]),
        (("SOLVER.LR_SCHEDULE", "constant"), [0.25, 0.5, 0.75, 1]),
        (("SOLVER.LR_SCHEDULE", "multistep", "SOLVER.STEPS", "[3]"), [0.25, 0.5, 0.75, 0.1]),
    ],
)
def test_learning_rates(tmp_path, options, expected):
    trainer = trainer_of(
        toy_cfg(tmp_path, "SOLVER.MAX_ITER", "4", "SOLVER.LR_FACTORS.heads.idle", "0.5", *options)
    )
    trainer.train()
    assert [rate / 0.01 for rate, _ in trainer.storage.history("lr").values()] == pytest.approx(
        expected, 1e-4
    )
    slow = [
        p for group in trainer.optimizer.param_groups if group["initial_lr"] == 0.005 for p in group["params"]
    ]
    assert {id(p) for p in slow} == {id(p) for p in trainer.model.heads["idle"].parameters()}


def test_a_rate_factor_may_outlive_its_task_but_not_be_misspelt(tmp_path):
    trainer = trainer_of(toy_cfg(tmp_path, "SOLVER.LR_FACTORS.heads.idle", "0.5", "TASKS.idle", "null"))
    assert {group["initial_lr"] for group in trainer.optimizer.param_groups} == {0.01}
    assert "heads.idle is unused" in (tmp_path / "log.txt").read_text()
    with pytest.raises(ConfigError, match=r"Did you mean heads.idle\?"):
        trainer_of(toy_cfg(tmp_path / "typo", "SOLVER.LR_FACTORS.heads.idel", "0.5"))


def test_the_run_length_in_passes(tmp_path):
    run_config(toy_cfg(tmp_path, "SOLVER.EPOCHS.two_losses", "2"))
    tasks = [task for task, _ in steps_seen(tmp_path).values()]
    assert tasks.count("two_losses") == 2 * 48 // 12 and tasks[-1] == "two_losses"

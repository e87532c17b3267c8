import json
import os
import signal

import pytest
import torch

from tests.engine.runs import assert_same_weights, lines_of, results, steps_seen, toy_cfg, weights
from uniloader import ConfigError, DataError, get_cfg
from uniloader.engine import DefaultTrainer, HookBase, default_setup, run_config

NOISY = ("MODEL.NOISY", "true")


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


def test_a_run_writes_its_files(tmp_path):
    returned = run_config(toy_cfg(tmp_path, "SOLVER.MAX_ITER", "45", "SOLVER.KEEP_CHECKPOINTS", "2"))
    assert returned == results(tmp_path) and returned["one_loss"]["val"]["count"] == 101
    metrics = lines_of(tmp_path / "metrics.json")
    assert [line["iteration"] for line in metrics] == [19, 39, 44]
    assert metrics[-1]["total_loss"] < metrics[0]["total_loss"]
    assert metrics[-1]["one_loss/asked_share"] == pytest.approx(2 / 3)
    assert metrics[-1]["one_loss/val/count"] == 101 and "data_time" in metrics[0]
    saved = sorted(path.name for path in tmp_path.glob("*.pth"))
    assert saved == ["model_0000039.pth", "model_0000044.pth", "model_final.pth"]
    assert (tmp_path / "last_checkpoint").read_text() == "model_final.pth"
    log = (tmp_path / "log.txt").read_text()
    assert "step 40/45" in log and "asked 66.7%" in log and "\x1b" not in log


def test_the_dumped_config_runs_again_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = run_config(toy_cfg("relative"))
    monkeypatch.chdir("/")
    cfg = get_cfg()
    cfg.merge_from_file(tmp_path / "relative/config.yaml")
    assert str(tmp_path / "relative") == cfg.OUTPUT_DIR
    assert run_config(cfg) == first


@pytest.mark.parametrize(
    "options",
    [
        (),
        ("DATALOADER.ACCUM_STEPS", "3", "SOLVER.CLIP_GRAD_NORM", "0.1", "TEST.EVAL_PERIOD", "4"),
        ("SOLVER.PRECISION", "bfloat16", "SOLVER.OPTIMIZER", "SGD"),
        ("SOLVER.PRECISION", "float16"),
        ("DATALOADER.MIXER", "{NAME: LossMixer, PERIOD: 4, DELAY: 4, POWER: 3}"),
        (
            "DATALOADER.MIXER",
            "{NAME: LossMixer, PERIOD: 4, DELAY: 4, POWER: 3}",
            "DATALOADER.NUM_WORKERS",
            "2",
        ),
    ],
)
def test_a_resumed_run_ends_with_the_same_bits(tmp_path, options):
    run_config(toy_cfg(tmp_path / "alone", *NOISY, *options))
    cfg = toy_cfg(tmp_path / "resumed", *NOISY, *options)
    interrupt(cfg, 13)
    run_config(cfg, resume=True)
    assert_same_weights(weights(tmp_path / "alone"), weights(tmp_path / "resumed"))
    assert [line["step"] for line in lines_of(tmp_path / "resumed/seen.jsonl")].count(0) <= 3


def test_accumulation_gives_the_gradient_of_the_whole_batch(tmp_path):
    plain = ("SOLVER.OPTIMIZER", "SGD", "SOLVER.MAX_ITER", "10")
    run_config(toy_cfg(tmp_path / "whole", *plain))
    run_config(
        toy_cfg(tmp_path / "split", *plain, "DATALOADER.ACCUM_STEPS", "4", "TASK_DEFAULTS.BATCH_SIZE", "3")
    )
    assert {task for task, _ in steps_seen(tmp_path / "whole").values()} == {"one_loss", "two_losses"}
    assert_same_weights(weights(tmp_path / "whole"), weights(tmp_path / "split"), 1e-6)


def test_the_loss_weight_scales_the_gradient(tmp_path):
    plain = ("SOLVER.OPTIMIZER", "SGD", "SOLVER.WEIGHT_DECAY", "0")
    run_config(toy_cfg(tmp_path / "rate", *plain, "SOLVER.BASE_LR", "0.005"))
    run_config(toy_cfg(tmp_path / "weight", *plain, "TASK_DEFAULTS.LOSS_WEIGHT", "0.5"))
    assert_same_weights(weights(tmp_path / "rate"), weights(tmp_path / "weight"), 1e-6)


def test_hooks_run_in_order_and_keep_their_state(tmp_path):
    class Diary(HookBase):
        def __init__(self):
            self.calls = []

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = ["loaded", len(state["calls"])]

    moments = ["before_train", "before_step", "after_backward", "after_step", "after_train"]
    for moment in moments:
        setattr(Diary, moment, lambda self, moment=moment: self.calls.append(moment))
    trainer_of(toy_cfg(tmp_path, "SOLVER.MAX_ITER", "1"), None, diary := Diary()).train()
    assert diary.calls == moments
    trainer_of(toy_cfg(tmp_path), later := Diary()).resume_or_load()
    assert later.calls == ["loaded", 3]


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


def test_skipping_a_step_leaves_the_others(tmp_path):
    run_config(toy_cfg(tmp_path / "all"))
    cfg = toy_cfg(tmp_path / "skipped", "DATALOADER.SKIP_STEPS", "[0, 9, 10, 23]")
    interrupt(cfg, 12)
    run_config(cfg, resume=True)
    expected = {
        step: seen for step, seen in steps_seen(tmp_path / "all").items() if step not in (0, 9, 10, 23)
    }
    assert steps_seen(tmp_path / "skipped") == expected


def test_tasks_may_come_and_go_at_a_resume(tmp_path):
    run_config(toy_cfg(tmp_path / "alone", "SOLVER.MAX_ITER", "60"))
    interrupt(toy_cfg(tmp_path / "changed"), 10)
    run_config(
        toy_cfg(tmp_path / "changed", "TASKS.two_losses", "null", "TASKS.new.WEIGHT", "1"), resume=True
    )
    alone, changed = (
        [keys for task, keys in steps_seen(tmp_path / run).values() if task == "one_loss"]
        for run in ("alone", "changed")
    )
    assert len(changed) > 12 and changed == alone[: len(changed)]
    assert "new" in {task for task, _ in steps_seen(tmp_path / "changed").values()}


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


def test_a_signal_during_evaluation_saves_the_step(tmp_path):
    class SignalAfter(HookBase):
        def after_backward(self):
            if self.trainer.iter == 6:
                os.kill(os.getpid(), signal.SIGUSR1)

    with pytest.raises(SystemExit) as stopped:
        trainer_of(toy_cfg(tmp_path, "TEST.EVAL_PERIOD", "7"), SignalAfter()).train()
    assert stopped.value.code == 128 + signal.SIGUSR1 and not (tmp_path / "results.json").exists()
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000006.pth"
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_resuming_a_finished_run_only_evaluates(tmp_path):
    first = run_config(toy_cfg(tmp_path))
    assert (
        run_config(toy_cfg(tmp_path), resume=True) == first == run_config(toy_cfg(tmp_path), eval_only=True)
    )
    assert len(lines_of(tmp_path / "seen.jsonl")) == 24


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


def test_a_loss_that_is_not_finite_names_step_and_task(tmp_path):
    with pytest.raises(FloatingPointError, match=r"At step \d+ the losses of the task"):
        run_config(toy_cfg(tmp_path, "SOLVER.OPTIMIZER", "SGD", "SOLVER.BASE_LR", "1e20"))


def test_float16_does_not_hide_a_loss_that_stays_infinite(tmp_path):
    trainer = trainer_of(toy_cfg(tmp_path, "SOLVER.PRECISION", "float16"))
    trainer.model.stem.bias.data.fill_(torch.inf)
    with pytest.raises(FloatingPointError, match="At step 16 "):
        trainer.train()


def test_any_model_has_the_key_for_its_weights(tmp_path):
    assert toy_cfg(tmp_path).MODEL == {"NAME": "ToyModel", "WEIGHTS": ""}


def test_tensorboard_gets_the_scalars(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_config(toy_cfg(tmp_path, "TENSORBOARD", "true"))
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("total_loss")
    expected = [(line["iteration"], line["total_loss"]) for line in lines_of(tmp_path / "metrics.json")]
    assert [(event.step, pytest.approx(event.value)) for event in events] == expected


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

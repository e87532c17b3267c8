"""Ctrl-C as a terminal sends it, to the whole process group, and signals that come through torchrun."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import torch.distributed.run

from tests.engine.distributed.pauses import (
    SGD,
    TORCHRUN,
    go_on,
    paused_ranks,
    pausing,
    read_until,
    steps_of,
    wait_until,
)
from tests.engine.runs import assert_same_weights, finish, free_port, results, toy_cfg, trainer_of, weights
from uniloader.engine import HookBase, run_config

LAUNCHERS = pytest.mark.parametrize("launcher", ["alone", "num_gpus", "torchrun"])


@pytest.fixture(autouse=True)
def usual_handler():
    """A script that starts the tests in the background has them ignore SIGINT."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def torchrun(*flags):
    return (
        *TORCHRUN,
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        *flags,
    )


@pytest.fixture
def interrupted(started, tmp_path, launcher):
    def interrupted(at, *overrides):
        """Start a run, and press Ctrl-C when it has got to that place."""
        flags = ("--num-gpus", 2) if launcher == "num_gpus" else ()
        prefix = torchrun("--max-restarts=1") if launcher == "torchrun" else ()
        process = started(tmp_path, *flags, *pausing(at), *overrides, launcher=prefix)
        paused_ranks(tmp_path, 1 if launcher == "alone" else 2)
        os.killpg(process.pid, signal.SIGINT)
        return process

    return interrupted


def assert_clean_exit(process, launcher):
    out, err = finish(process, 1 if launcher == "torchrun" else 130)
    if launcher == "torchrun":  # its agent ends with a traceback of its own, whatever the ranks do
        err = err.partition("uniloader: interrupted.")[0]
    assert "Traceback" not in err
    return out


def catches(pid, number):
    mask = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return bool(int(mask, 16) >> (number - 1) & 1)


class CtrlC(HookBase):
    def __init__(self, step, times=1):
        self.step, self.times = step, times

    def after_backward(self):
        for _ in range(self.times * (self.trainer.iter == self.step)):
            signal.raise_signal(signal.SIGINT)


def test_a_program_gets_its_keyboard_interrupt_after_the_save(tmp_path, alone):
    with pytest.raises(KeyboardInterrupt) as caught:
        trainer_of(toy_cfg(tmp_path, *SGD), CtrlC(7)).train()
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000007.pth" and caught.value.code == 130
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    run_config(toy_cfg(tmp_path, *SGD), resume=True)
    assert_same_weights(weights(tmp_path), weights(alone))


def test_a_second_ctrl_c_saves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        trainer_of(toy_cfg(tmp_path), CtrlC(7, times=2)).train()
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000004.pth"


def test_ctrl_c_in_the_last_step_is_not_lost(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        trainer_of(toy_cfg(tmp_path, "TASKS.one_loss.TEST", "null"), CtrlC(23)).train()
    assert (tmp_path / "last_checkpoint").read_text() == "model_final.pth"


def test_a_run_that_was_told_to_ignore_ctrl_c_does(tmp_path):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert trainer_of(toy_cfg(tmp_path), CtrlC(7)).train()["one_loss"]["val"]["count"] == 101


@pytest.mark.slow
@LAUNCHERS
@pytest.mark.parametrize("at", ["step7", "predict"])
def test_the_first_ctrl_c_saves(tmp_path, alone, interrupted, launcher, at):
    process = interrupted(at, "TEST.EVAL_PERIOD", 8)
    read_until(process.stderr, "Press Ctrl-C again")
    go_on(tmp_path)
    assert "after 8 steps. Go on with --resume" in assert_clean_exit(process, launcher)
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000007.pth"
    assert not (tmp_path / "results.json").exists()
    run_config(toy_cfg(tmp_path, *SGD), resume=True)
    assert steps_of(tmp_path) == list(range(24)) and results(tmp_path)["one_loss"]["val"]["count"] == 101
    assert_same_weights(weights(tmp_path), weights(alone), 1e-5)


@pytest.mark.slow
@LAUNCHERS
def test_the_second_ctrl_c_stops_a_step_that_never_ends(tmp_path, interrupted, launcher):
    process = interrupted("step7")
    read_until(process.stderr, "Press Ctrl-C again")
    if launcher == "torchrun":  # rank 0 can say so before rank 1 has acted, by giving up its handlers
        wait_until(lambda: not catches(paused_ranks(tmp_path, 2)[1], signal.SIGTERM))
    os.killpg(process.pid, signal.SIGINT)
    _, err = finish(process, 1 if launcher == "torchrun" else 130)
    assert "forcefully" not in err  # as torchrun says when it has waited in vain
    assert not psutil.pid_exists(paused_ranks(tmp_path, 1)[0])
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000004.pth"


@pytest.mark.slow
@LAUNCHERS
def test_before_the_first_step_one_ctrl_c_is_enough(interrupted, launcher):
    assert_clean_exit(interrupted("build"), launcher)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["alone"])
def test_ctrl_c_saves_although_it_has_ended_the_reader_of_the_output(tmp_path, interrupted):
    process = interrupted("step7")
    process.stdout.close()
    process.stderr.close()
    go_on(tmp_path)
    process.wait()
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000007.pth"


@pytest.mark.slow
@pytest.mark.skipif(
    "--shutdown-timeout" not in torch.distributed.run.get_args_parser().format_help(),
    reason="this torchrun lacks the flags",
)
@pytest.mark.parametrize(("seconds", "saved"), [(240, "model_0000007.pth"), (1, "model_0000004.pth")])
def test_torchruns_flags_pass_on_sigusr1_and_set_the_time_to_save(tmp_path, started, seconds, saved):
    flags = ("--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1", f"--shutdown-timeout={seconds}")
    agent = started(tmp_path, *pausing("step7"), launcher=torchrun(*flags))
    last = paused_ranks(tmp_path, 2)[-1]
    agent.send_signal(signal.SIGUSR1)
    read_until(agent.stderr, f"{last} closing signal SIGUSR1")
    if seconds > 1:
        go_on(tmp_path)
    finish(agent, 1)
    assert (tmp_path / "last_checkpoint").read_text() == saved

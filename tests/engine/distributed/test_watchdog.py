import time

import pytest

from tests.engine.runs import toy_cfg
from uniloader import TRANSFORMS
from uniloader.engine import DefaultTrainer, HookBase


def stall(caplog):
    """Until the watchdog has spoken, and long enough after that for it to repeat itself."""
    caplog.clear()
    deadline = time.monotonic() + 20
    while "no progress" not in caplog.text and time.monotonic() < deadline:
        time.sleep(0.02)
    time.sleep(0.3)
    return caplog.messages


@TRANSFORMS.register()
class CallsBack:
    callback = None

    def __call__(self, sample, rng):
        CallsBack.callback(sample.record.key)
        return sample


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("46", "sample 46: no progress for 0.2 s in the stage transform"),
        ("hook", "no sample: no progress for 0.2 s in the stage stall"),
    ],
)
def test_a_stall_in_the_training_process_is_named_once(tmp_path, caplog, monkeypatch, place, words):
    said = []

    def reach(here):
        if here == place:
            said.extend(stall(caplog))

    class Waiting(HookBase):
        def after_backward(self):
            reach("hook")

    monkeypatch.setattr(CallsBack, "callback", reach)
    options = "TASKS.one_loss null TASK_DEFAULTS.TRANSFORMS [CallsBack,Normalize] SOLVER.MAX_ITER 1"
    trainer = DefaultTrainer(toy_cfg(tmp_path, *options.split(), "DATALOADER.SAMPLE_TIMEOUT", "0.2"))
    trainer.register_hooks([Waiting()])
    trainer.train()
    (message,) = said
    assert message.startswith(f"Rank 0, task two_losses, step 0, {words}") and "in reach" in message

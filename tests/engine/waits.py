"""Counting the trainer's waits for its device."""

import pytest

from uniloader.engine import DefaultTrainer, HookBase

ACCUMULATED = {"DATALOADER": {"ACCUM_STEPS": 2}, "SOLVER": {"CLIP_GRAD_NORM": 1.0}}
BY_LOSSES = {"DATALOADER": {"MIXER": {"NAME": "LossMixer", "PERIOD": 1, "DELAY": 1}}}


class _Done(Exception):
    pass


def waits_in_a_step(cfg, waits):
    """What the list `waits` gains in the second step, with all of the trainer's hooks. It logs nothing."""
    counts = []

    class Count(HookBase):
        def before_step(self):
            counts.append(len(waits))
            if len(counts) == 3:
                raise _Done

    cfg.SOLVER.update(MAX_ITER=100, CHECKPOINT_PERIOD=0)
    cfg.TASKS.t.TEST = {}
    trainer = DefaultTrainer(cfg)
    trainer.register_hooks([Count()])
    with pytest.raises(_Done):
        trainer.train()
    return waits[counts[1] : counts[2]]

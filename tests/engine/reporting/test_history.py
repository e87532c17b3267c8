import pytest
import torch

from tests.engine.runs import toy_cfg, trainer_of
from uniloader.engine import HookBase
from uniloader.engine.distributed.readback import Readback
from uniloader.engine.reporting.history import Checksums
from uniloader.inspection.replay import replay_step


def test_checksums_are_of_the_batch_as_it_came():
    batch = {"images": torch.rand(2, 3, 8, 8), "labels": torch.arange(2)}
    batch["inputs"] = {"pixel_attention_mask": torch.ones(2, 1, 8, 8, dtype=torch.bool)}
    expected, finish = Checksums.of(batch), Checksums.begin(batch, Readback())
    batch["labels"] += 1
    batch["inputs"]["pixel_attention_mask"][0, 0, 4:] = False
    assert finish() == expected
    assert expected.differences(Checksums.of(batch)) == ["tokens, labels or sizes", "pixels"]


def test_a_step_that_breaks_the_device_can_be_replayed(tmp_path, request):
    request.addfinalizer((patch := pytest.MonkeyPatch()).undo)

    def fail(*_):
        raise RuntimeError("device-side assert triggered")

    class Break(HookBase):
        def after_backward(self):
            if self.trainer.iter == 2:
                patch.setattr(Readback, "wait", fail)
                fail()

    with pytest.raises(RuntimeError, match="device-side assert"):
        trainer_of(toy_cfg(tmp_path), Break()).train()
    patch.undo()
    assert replay_step(tmp_path, 2).verified

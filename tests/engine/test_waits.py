"""A step waits for its device once. Here that is `meta`, whose tensors have no values, so any read raises."""

import contextlib
import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import Tensor

from tests.engine.waits import ACCUMULATED, BY_LOSSES, waits_in_a_step
from tests.modeling.every_head import HEADS, head_config
from uniloader import MODELS
from uniloader.structures.host_copies import on_host, to_device

META = torch.device("meta")
QUICK = ("masked words", "multiple choice", "SGCls")


class Copies(torch.overrides.TorchFunctionMode):
    """Notes the file of each copy that would wait for a GPU. One from the device gives ones."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, first = kwargs or {}, args[0] if args else None
        is_on_device = isinstance(first, Tensor) and first.is_meta
        if is_on_device and (function is Tensor.cpu or (function is Tensor.to and args[1:2] == ("cpu",))):
            result, is_copy = torch.ones(first.shape, dtype=first.dtype), True
        else:
            result = function(*args, **kwargs)
            is_sent = function in (Tensor.to, torch.tensor, torch.as_tensor) and not is_on_device
            is_copy = (is_sent or function is Tensor.new_tensor) and result.is_meta
        if is_on_device and function in (Tensor.__getitem__, Tensor.__setitem__):
            parts = args[1] if isinstance(args[1], tuple) else [args[1]]
            is_copy = any(isinstance(p, list) or (torch.is_tensor(p) and p.is_cpu and p.ndim) for p in parts)
        if is_copy and not kwargs.get("non_blocking"):
            self.waits.append(Path(sys._getframe(1).f_code.co_filename).name)
        return result


@pytest.fixture
def waits(monkeypatch):
    for module in ("trainer", "distributed.gradients", "distributed.parallel"):
        monkeypatch.setattr(f"uniloader.engine.{module}.current_device", lambda: META)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # meta has none

    def count(cfg):
        cfg.SOLVER.OPTIMIZER = "SGD"
        with Copies() as copies:
            # The loader copies without blocking only to a real GPU.
            return [file for file in waits_in_a_step(cfg, copies.waits) if file != "device.py"]

    return count


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in HEADS if n != "SGDet"],
)
def test_a_step_of_a_built_in_head_waits_once(tmp_path, waits, name):
    assert waits(head_config(tmp_path, name)) == ["readback.py"]


@MODELS.register()
class CountsOnTheDevice(torch.nn.Module):
    def __init__(self, losses: int, reads: bool = False):
        super().__init__()
        self.words, self.losses, self.reads = torch.nn.Embedding(99, 1), losses, reads

    def forward(self, task_name, batch):
        mask = batch["attention_mask"]
        total = (self.words(batch["input_ids"])[..., 0] * mask).sum()
        return {
            f"loss_{n}": (total, mask.sum().cpu() if self.reads else mask.sum()) for n in range(self.losses)
        }


@pytest.mark.parametrize(
    ("losses", "keys"),
    [(1, ACCUMULATED), (2, ACCUMULATED), (1, BY_LOSSES)],
)
def test_accumulation_clipping_and_counts_on_the_device_add_no_wait(tmp_path, waits, losses, keys):
    cfg = head_config(tmp_path, "caption", MODEL={"NAME": "CountsOnTheDevice", "LOSSES": losses}, **keys)
    assert waits(cfg) == ["readback.py"]


def test_a_models_own_read_is_counted(tmp_path, waits):
    cfg = head_config(tmp_path, "caption", MODEL={"NAME": "CountsOnTheDevice", "LOSSES": 1, "READS": True})
    assert waits(cfg) == ["test_waits.py", "readback.py"]


def test_a_host_copy_outlives_its_original_but_not_a_change_on_the_device():
    with Copies() as copies:
        moved = to_device(original := torch.tensor([3, 4]), META)
        original.zero_()
        assert on_host(moved).tolist() == [3, 4] and not copies.waits
        moved[1:].add_(1)
        assert on_host(moved).tolist() == [1, 1] and len(copies.waits) == 1
        assert on_host(copy.deepcopy(moved)).tolist() == [1, 1]  # which counts its changes anew
        with torch.inference_mode():  # where changes leave no trace
            assert on_host(to_device([3, 4], META)).tolist() == [1, 1]


@pytest.mark.parametrize(("device", "waits"), [("cuda", False), ("mps", True)])
def test_only_cuda_is_trusted_to_have_read_a_copys_source(device, waits):
    class Sent(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is not Tensor.to:
                return function(*args, **(kwargs or {}))
            self.blocks = not kwargs["non_blocking"]
            return args[0]

    with Sent() as sent:
        to_device([0.5], torch.device(device))
    assert sent.blocks == waits

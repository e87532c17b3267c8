"""Batches on their way to a real GPU. `tests/loader/sources/test_feed.py` has the order of the calls."""

import itertools
import multiprocessing
import os
import signal

import numpy as np
import pytest
import torch

from tests.loader.parts import config, task
from tests.loader.sources.test_feed import until_the_workers_are_done
from uniloader import build_test_loader, build_train_loader
from uniloader.loader.workers.cuda import Cuda

pytestmark = pytest.mark.gpu

CYCLES_PER_SECOND = 1.5e9  # roughly
TASKS = {
    "small": task(data={"SIDE": 8}, transforms=["Normalize"]),
    "own": task(data={"SIDE": 150}, TYPE="OwnPixels"),
    "large": task(data={"SIDE": 600}, transforms=["Normalize"]),
}


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("it is about CUDA's own calls")
    return device


def keep_busy(device, seconds):
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))


def read_late(batches, device):
    """What a step sees that runs long after the host has gone on, and has dropped the batch."""
    seen = []
    for batch in batches:
        keep_busy(device, 0.02)
        own = [tensor.float() for tensor in batch.get("inputs", {}).get("tensor", ())]
        seen.append([batch["images"][..., ::7, ::5].clone(), batch["group_ids"].clone(), *own])
        assert all(tensor.device.type == device.type for tensor in seen[-1])
    return [[tensor.cpu() for tensor in tensors] for tensors in seen]


def training(cfg, device, count):
    with build_train_loader(cfg, device=device) as loader:
        return read_late((batch for _, batch in itertools.islice(loader, count)), device)


@pytest.mark.parametrize(("workers", "budget"), [(0, 64), (2, 64), (2, 10), (2, 0)])
def test_a_busy_device_gets_the_cpus_batches(tmp_path, device, workers, budget):
    found = training(config(tmp_path, TASKS, NUM_WORKERS=workers, PREFETCH_MB=budget), device, 30)
    torch.testing.assert_close(found, training(config(tmp_path, TASKS), torch.device("cpu"), 30))


def test_so_does_an_evaluation_in_each_pass(tmp_path, device):
    cfg = config(tmp_path, TASKS, NUM_WORKERS=2)
    loader = build_test_loader(cfg, "large", "val", device=device)
    expected = read_late(build_test_loader(cfg, "large", "val"), torch.device("cpu"))
    for _ in range(2):
        torch.testing.assert_close(read_late(loader, device), expected)


def test_workers_that_are_forked_beside_pinned_slots_change_nothing(tmp_path, device):
    def between_kills(loader):
        for step, (_, batch) in enumerate(itertools.islice(loader, 20)):
            if step % 7 == 6:
                os.kill(
                    max(child.pid for child in set(multiprocessing.active_children()) - others),
                    signal.SIGKILL,
                )
            yield batch

    others = set(multiprocessing.active_children())
    with build_train_loader(config(tmp_path, TASKS, NUM_WORKERS=2), device=device) as loader:
        found = read_late(between_kills(loader), device)
    torch.testing.assert_close(found, training(config(tmp_path, TASKS), torch.device("cpu"), 20))


def test_next_does_not_wait_for_the_step_before_and_the_copy_overlaps_it(tmp_path, cuda):
    cfg = config(tmp_path, {"large": TASKS["large"]}, NUM_WORKERS=1)
    with build_train_loader(cfg, device=cuda) as loader:
        for _ in range(20):  # until the slots are pinned, and torch's caches are filled
            until_the_workers_are_done(loader)
            next(loader)
        until_the_workers_are_done(loader)
        torch.cuda.synchronize(cuda)
        keep_busy(cuda, 3)
        step = torch.cuda.current_stream(cuda).record_event()
        next(loader)
        loader._source._feed._ahead.event.synchronize()
        assert not step.query()
        pinned = [slot._pinned for slot in loader._source.pool._budget.slots if slot._pinned is not None]
        assert pinned and all(torch.from_numpy(memory).is_pinned() for memory in pinned)
    assert not any(torch.from_numpy(memory).is_pinned() for memory in pinned)


def test_torch_sees_no_wait_in_next(tmp_path, cuda):
    with build_train_loader(config(tmp_path, TASKS, NUM_WORKERS=2), device=cuda) as loader:
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert {name for name, _ in itertools.islice(loader, 12)} == set(TASKS)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_a_registration_that_fails_leaves_no_error_for_the_next_kernel(cuda):
    calls, memory = Cuda(cuda), np.ones(2**22, np.uint8)
    assert calls.register(memory.ctypes.data, memory.nbytes) is None
    try:
        assert "already" in calls.register(memory.ctypes.data, memory.nbytes)
        assert torch.ones(3, device=cuda).sum() == 3
    finally:
        calls.unregister(memory.ctypes.data)

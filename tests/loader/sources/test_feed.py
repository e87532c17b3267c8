"""The way to a GPU, with a stand-in for CUDA that checks the order of the calls."""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
import torch

from tests.loader.parts import Echo, config, ledger, samples, saved, stream, take, task
from tests.loader.sources.test_bad_samples import mishap
from uniloader import TASKS, build_test_loader, build_train_loader
from uniloader.loader.workers.cuda import Cuda
from uniloader.utils import first_warning

SIDE = 150  # so that a batch of 6 lies in its slot


class Event:
    def __init__(self, gpu):
        self.gpu, self.copies, self.is_done = gpu, gpu.unrecorded, False

    def query(self):
        return self.is_done

    def synchronize(self):
        self.gpu.log.append("wait")
        self.end()

    def end(self):
        for address, seen in self.copies:
            assert self.gpu.is_pinned(address, len(seen)), "unpinned during a copy"
            assert ctypes.string_at(address, len(seen)) == seen, "overwritten during a copy"
        self.copies, self.is_done = [], True


class RecordingCuda:
    """A copy holds rubbish until it is handed over, and reads its source until `lag` more were begun."""

    def __init__(self):
        self.log, self.pinned, self.events, self.unrecorded, self.values = [], {}, [], [], {}
        self.lag, self.refusal, self.is_full, self.is_copying = 0, None, False, False

    def register(self, address, size):
        assert not self.is_pinned(address, 1)
        self.log.append("register")
        if not self.refusal:
            self.pinned[address] = size, self.inode_at(address)
        return self.refusal

    def unregister(self, address):
        size, inode = self.pinned[address]
        assert self.inode_at(address) == inode and self.size_of(inode) >= size, "shrunk while pinned"
        assert not any(address <= at < address + size for event in self.events for at, _ in event.copies)
        del self.pinned[address]

    @contextlib.contextmanager
    def copying(self):
        self.is_copying = True
        yield
        self.is_copying = False

    def copy(self, tensor):
        assert self.is_copying and tensor.is_contiguous()
        if self.is_full:
            raise torch.OutOfMemoryError("the GPU is full")
        if self.is_pinned(tensor.data_ptr(), tensor.nbytes):
            self.log.append("direct")
            self.unrecorded.append((tensor.data_ptr(), tensor.numpy().tobytes()))
        elif tensor.nbytes > 2**18:
            self.log.append("staged")
        self.values[copy := torch.full_like(tensor, 99)] = tensor.clone()
        return copy

    def record(self):
        self.log.append("begin")
        self.events.append(Event(self))
        self.unrecorded = []
        for event in self.events[: len(self.events) - self.lag]:
            event.end()
        return self.events[-1]

    def hand_over(self, copies, event):
        self.log.append("hand over")
        for copy in copies:
            copy.copy_(self.values.pop(copy))

    def is_pinned(self, address, size):
        return any(start <= address <= start + length - size for start, (length, _) in self.pinned.items())

    def inode_at(self, address):
        with open("/proc/self/maps") as maps:
            (line,) = (line for line in maps if int(line.split("-")[0], 16) == address)
        return int(line.split()[4])

    def size_of(self, inode):
        files = (entry.stat() for entry in os.scandir("/proc/self/fd") if os.path.exists(entry))
        return next(status.st_size for status in files if status.st_ino == inode)


@TASKS.register()
class OwnPixels(Echo):
    def encode(self, sample, rng):
        return {**super().encode(sample, rng), "pixels": sample.image}

    def collate(self, items):
        pixels = np.stack([item.pop("pixels") for item in items])
        return {**super().collate(items), "array": pixels, "inputs": {"tensor": (torch.tensor(pixels),)}}

    def finish(self, batch):
        return {**batch, "sum": batch["inputs"]["tensor"][0].sum()}


@pytest.fixture
def gpu(monkeypatch):
    if not os.path.exists("/proc/self/maps"):
        pytest.skip("the stand-in reads /proc")
    stand_in = RecordingCuda()
    monkeypatch.setattr(Cuda, "of", lambda device: stand_in)
    yield stand_in
    assert not stand_in.pinned


def without_gpu(monkeypatch, cfg, count):
    with monkeypatch.context() as patch:
        patch.setattr(Cuda, "of", lambda device: None)
        return stream(cfg, count)


def tasks(**options):
    return {"a": task(data={"SIDE": SIDE, **options.pop("data", {})}, **options)}


def until_the_workers_are_done(loader):
    pool = loader._source.pool
    while pool._crew.is_busy:
        time.sleep(0.005)
        pool._queue.advance(is_wanted=False)


@pytest.mark.parametrize("lag", [0, 1, 3, 9])
@pytest.mark.parametrize(("workers", "budget"), [(2, 64), (2, 2), (2, 0), (0, 64)])
def test_a_slot_stays_pinned_and_untouched_until_its_copy_has_ended(
    tmp_path, monkeypatch, gpu, lag, workers, budget
):
    gpu.lag = lag
    entries = {str(side): task(data={"SIDE": side}, transforms=["Normalize"]) for side in (8, SIDE, 260)}
    with build_train_loader(config(tmp_path, entries, NUM_WORKERS=workers, PREFETCH_MB=budget)) as loader:
        found = take(loader, 15)
        assert "wait" not in gpu.log and ("direct" in gpu.log) == (workers > 0)
    assert found == without_gpu(monkeypatch, config(tmp_path, entries), 15)


def test_the_next_copy_begins_before_a_batch_is_delivered_and_slots_are_pinned_once(tmp_path, gpu):
    with build_train_loader(config(tmp_path, tasks(), NUM_WORKERS=1)) as loader:
        for _ in range(20):
            until_the_workers_are_done(loader)
            gpu.log.clear()
            next(loader)
        assert gpu.log == ["hand over", "direct", "begin"]


def test_a_tasks_own_tensors_are_pinned_too_and_its_arrays_are_not(tmp_path, gpu):
    with build_train_loader(config(tmp_path, tasks(TYPE="OwnPixels"), NUM_WORKERS=1)) as loader:
        for _, batch in itertools.islice(loader, 8):
            assert batch["sum"] == batch["array"].sum() == batch["images"].sum()
            assert not gpu.is_pinned(batch["array"].ctypes.data, 1)
    assert "staged" not in gpu.log and gpu.log.count("direct") == 2 * gpu.log.count("begin")


def test_the_state_the_log_and_errors_do_not_run_ahead(tmp_path, gpu):
    entries = tasks(data={"UNREADABLE": [13]}, transforms=[mishap("20", "bug")], SAMPLER="SequentialSampler")
    with build_train_loader(config(tmp_path, entries, NUM_WORKERS=1)) as loader:
        for _ in range(2):
            until_the_workers_are_done(loader)
            next(loader)
        assert gpu.log.count("begin") == 3
        assert saved(loader)["step"] == 2 and not (tmp_path / "bad_samples.jsonl").exists()
        next(loader)
        assert [entry["step"] for entry in ledger(tmp_path)] == [2]
        with pytest.raises(RuntimeError, match="sample 20: ZeroDivisionError"):
            next(loader)


def test_a_full_gpu_is_an_error_only_at_the_batchs_own_turn(tmp_path, monkeypatch, gpu):
    with build_train_loader(config(tmp_path, tasks(), NUM_WORKERS=1)) as loader:
        found = take(loader, 1)
        for gpu.is_full in (False, True):
            until_the_workers_are_done(loader)
            found += take(loader, 1)
        with pytest.raises(torch.OutOfMemoryError):
            next(loader)
        gpu.is_full = False
        found += take(loader, 2)
    assert found == without_gpu(monkeypatch, config(tmp_path, tasks()), 5)


def test_a_seek_a_lost_worker_and_a_fork_disturb_no_copy(tmp_path, monkeypatch, gpu):
    gpu.lag, others = 2, set(multiprocessing.active_children())
    expected = without_gpu(monkeypatch, config(tmp_path, tasks()), 12)
    with build_train_loader(config(tmp_path, tasks(), NUM_WORKERS=1)) as loader:
        for step in (0, 7, 2, 5, 9, 1):
            loader.seek(step)
            assert take(loader, 1) == expected[step : step + 1]
            until_the_workers_are_done(loader)
            assert take(loader, 1) == expected[step + 1 : step + 2]
            (worker,) = set(multiprocessing.active_children()) - others
            os.kill(worker.pid, signal.SIGKILL)
            (child := multiprocessing.get_context("fork").Process()).start()
            child.join()
    assert "staged" not in gpu.log


def test_memory_that_cannot_be_pinned_is_copied_once_more(tmp_path, monkeypatch, caplog, gpu):
    monkeypatch.setattr(first_warning, "_given", set())
    gpu.refusal = "out of memory"
    found = stream(config(tmp_path, tasks(), NUM_WORKERS=1), 20)
    assert found == without_gpu(monkeypatch, config(tmp_path, tasks()), 20)
    assert caplog.text.count("cannot be pinned (out of memory)") == 1 and gpu.log.count("register") <= 8


def test_an_evaluation_takes_the_same_way(tmp_path, monkeypatch, gpu):
    cfg = config(tmp_path, tasks(), NUM_WORKERS=1)
    found = list(map(samples, build_test_loader(cfg, "a", "val")))
    assert gpu.log.count("direct") == 4 and not gpu.pinned
    monkeypatch.setattr(Cuda, "of", lambda device: None)
    assert found == list(map(samples, build_test_loader(cfg, "a", "val")))

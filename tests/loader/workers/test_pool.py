"""The pool alone, with requests that have nothing to do with batches."""

import dataclasses
import gc
import multiprocessing
import os

import numpy as np
import pytest
import torch

from uniloader import get_cfg
from uniloader.loader.run_setup import RunSetup
from uniloader.loader.workers.pool import WorkerPool, _release
from uniloader.loader.workers.request import Call, Request, WorkerError
from uniloader.structures.arrays import LazyArray
from uniloader.utils import activity

TORCH_TYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float32),
    *(torch.float64, torch.complex64, torch.float8_e4m3fn),
]
NUMPY_TYPES = [bool, np.uint8, ">i4", np.float16, np.complex128, "U3", "datetime64[s]", "u1,f4", object]


@dataclasses.dataclass(frozen=True)
class Filled(Request):
    value: int

    def run(self, handler, skip):
        return torch.full((handler,), self.value, dtype=torch.uint8)


@dataclasses.dataclass
class Nested:
    inner: list


def pool(handlers, **options):
    return WorkerPool(dataclasses.replace(RunSetup(get_cfg()).pool_options, **options), handlers)


def through_a_worker(value):
    with pool({"it": lambda skip: value}, workers=1) as one:
        return one.fetch(Call("it"))


def is_in_shared_memory(address):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if line.split()[1].endswith("s")]
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


def shared_bytes(one):
    return sum(os.fstat(slot.descriptor).st_size for slot in one._budget.slots)


@pytest.mark.parametrize("side", [0, 1, 5, 1100], ids="side {}".format)
def test_tensors_and_arrays_of_every_type_and_layout_arrive_unchanged(side):
    numbers = np.arange(side * side).reshape(side, side) % 7
    tensors = [torch.from_numpy(numbers).to(dtype) for dtype in TORCH_TYPES]
    tensors += [tensors[3].T, tensors[3][::2], tensors[3][:1].expand(side, side), tensors[8].conj()]
    tensors += [tensors[6].clone().requires_grad_(), torch.tensor(side)]
    small = numbers[:300, :900]
    arrays = [small.astype(dtype) for dtype in NUMPY_TYPES] + [numbers.T, numbers[::-1, ::2], np.array(side)]
    got = through_a_worker({"tensors": tensors, "nested": Nested([(array,) for array in arrays])})
    for arrived, sent in zip(got["tensors"], tensors, strict=True):
        assert (arrived.dtype, arrived.shape) == (sent.dtype, sent.shape)
        assert torch.equal(arrived.to(torch.complex64), sent.to(torch.complex64))
    for (arrived,), sent in zip(got["nested"].inner, arrays, strict=True):
        assert arrived.dtype == sent.dtype and np.array_equal(arrived, sent) and arrived.flags.writeable


def test_what_is_no_plain_tensor_arrives_as_itself():
    sparse, masked = torch.eye(600).to_sparse(), np.ma.masked_less(np.arange(100_000), 5)
    got = through_a_worker([sparse, masked, torch.nn.Parameter(torch.ones(300, 300))])
    assert got[0].is_sparse and torch.equal(got[0].to_dense(), torch.eye(600))
    assert got[1].count() == 99_995 and isinstance(got[2], torch.nn.Parameter)


def test_large_arrays_are_not_copied_and_outlive_the_pool():
    tensor, array, small = through_a_worker([torch.ones(10**6), np.ones(10**6), torch.ones(10)])
    assert is_in_shared_memory(tensor.data_ptr()) and is_in_shared_memory(array.ctypes.data)
    assert not is_in_shared_memory(small.data_ptr())
    assert tensor.sum() == array.sum() == 10**6


def test_a_slot_is_held_until_the_last_view_of_its_result_is_dropped():
    with pool({"a": 2**20}, workers=2) as one:
        results = one.map([Filled("a", value) for value in range(60)])
        kept = [next(results)[5:9].numpy() for _ in range(20)]
        assert [view.tolist() for view in kept] == [[value] * 4 for value in range(20)]
        assert [is_in_shared_memory(view.ctypes.data) for view in kept] == [True] * 4 + [False] * 16
        kept.clear()
        gc.collect()
        for value, result in enumerate(results, 20):
            assert is_in_shared_memory(result.data_ptr()) and (result == value).all()


@pytest.mark.parametrize("results_in_budget", [0, 1, 2, 3, 5])
def test_held_results_count_against_the_budget(results_in_budget):
    one_slot = 1.07 * 2**20
    with pool({"a": 2**20}, workers=2, max_bytes=int(results_in_budget * one_slot)) as one:
        kept = []
        for value, result in enumerate(one.map([Filled("a", value) for value in range(40)])):
            kept = [*kept, (value, result)][-(value % 7) :]
            assert shared_bytes(one) <= max(1, results_in_budget) * one_slot
            assert all((result == value).all() for value, result in kept)


def test_a_result_that_a_forked_child_has_inherited_never_changes():
    context = multiprocessing.get_context("fork")
    go_on = context.Event()

    def check_later(result):
        go_on.wait(60)
        os._exit(0 if (result.numpy() == 0).all() else 1)

    with pool({"a": 2**20}, workers=1) as one:
        results = one.map([Filled("a", value) for value in range(20)])
        child = context.Process(target=check_later, args=(next(results),))
        child.start()
        assert [int(result[0]) for result in results] == list(range(1, 20))
        go_on.set()
        child.join()
    assert child.exitcode == 0


def test_starting_workers_does_not_keep_a_slot_held():
    with pool({"a": 2**20}, workers=1) as one:
        result = one.fetch(Filled("a", 1))
        assert through_a_worker(5) == 5 and len(one._budget.held()) == 1
        del result
        assert len(one._budget.held()) == 0


@pytest.mark.parametrize("results_in_budget", [2, 3, 5])
def test_held_results_leave_room_to_prefetch(results_in_budget):
    with pool({"a": 2**20}, workers=2, max_bytes=int(results_in_budget * 1.07 * 2**20)) as one:
        results = one.map([Filled("a", value) for value in range(20)])
        kept = [next(results) for _ in range(10)]
        assert len(kept) == 10 and one._queue.jobs[0].slot is not None


def test_a_request_that_ignores_what_it_must_skip_ends_with_an_error():
    def crash(skip):
        activity.turn_to(3)
        activity.enter("read")
        os._exit(1)

    with pool({"a": crash}, workers=1) as one, pytest.raises(RuntimeError, match="record 3: a worker died"):
        one.fetch(Call("a"))


class Sevens(LazyArray):
    shape, dtype = (2**20,), np.dtype(np.uint8)

    def write_into(self, out):
        out[:] = 7


def test_lazy_arrays_are_written_into_place_and_can_all_be_kept():
    with pool({"a": lambda skip: Sevens()}, workers=1) as one:
        kept = list(one.map([Call("a")] * 20))
    assert [is_in_shared_memory(array.ctypes.data) for array in kept] == [True] * 5 + [False] * 15
    assert all((array == 7).all() for array in kept)


def test_a_pool_can_be_closed_after_the_exit_handlers_have_released_it():
    one = pool({"a": 8}, workers=1)
    one.fetch(Filled("a", 0), [Filled("a", 1)])
    _release(one._crew.workers, one._budget)
    one.close()
    assert not one._queue.jobs


def test_a_bug_names_its_request():
    with (
        pool({"halves": lambda skip: 1 / 0}, workers=1) as one,
        pytest.raises(WorkerError, match="halves: Zero"),
    ):
        one.fetch(Call("halves"))

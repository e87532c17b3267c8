"""The pool of workers. As every request is a pure function, a lost worker is simply replaced."""

import dataclasses
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch.multiprocessing

from uniloader.config.live import naming_unpicklable
from uniloader.io.storage.settings import StorageSettings
from uniloader.loader.workers.limits import FILES_TO_GROW, files_to_spare, shortages_named
from uniloader.loader.workers.losses import Losses
from uniloader.loader.workers.request import Fault, Request, T
from uniloader.loader.workers.shared_memory import Contents, LazyArray, Slot, with_headroom
from uniloader.loader.workers.worker import Answer, Inheritance, Message, Worker
from uniloader.utils.activity import Board
from uniloader.utils.first_warning import warn_of_first
from uniloader.utils.global_rng import borrowed_globals
from uniloader.utils.interrupts import SECONDS_TO_FINISH, safe_point, shielded

REQUESTS_PER_WORKER = 3
_WITHOUT_PICKLING = "set DATALOADER.START_METHOD to fork, or DATALOADER.NUM_WORKERS to 0"
_MAX_HELD_SLOTS = 4
_FILES_PER_SLOT = 2  # the file and its mapping
_FILES_PER_WORKER = 3 + REQUESTS_PER_WORKER * _FILES_PER_SLOT


@dataclass(frozen=True)
class PoolOptions:
    """How a pool runs, and what its workers need in order to unpickle and call the handlers."""

    workers: int
    start_method: str
    timeout: float
    """Seconds without progress after which a worker counts as hung."""
    max_bytes: int
    """Of shared memory. One result is always allowed."""
    rank: int
    imports: Sequence[tuple[str, str]]
    storage: StorageSettings
    live_objects: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The config's, by key, so that one that cannot be pickled can be named."""


@dataclass
class _Pending:
    request: Request[Any]
    slot: int
    worker: int
    generation: int
    losses: Losses
    answered: bool = False
    answer: Answer = None


class WorkerPool(AbstractContextManager["WorkerPool"]):
    """Runs requests ahead of need in worker processes or, with no workers, on demand in this one.

    Args:
        options: The number of workers, and their limits.
        handlers: The objects that requests run on, by name.

    Attributes:
        skip: For each handler, the records that crashed or hung a worker twice. Requests are told of them.
    """

    def __init__(self, options: PoolOptions, handlers: Mapping[str, Any]) -> None:
        self.options, self._handlers = _within_the_file_limit(options), handlers
        self._context = torch.multiprocessing.get_context(
            options.start_method or ("fork" if sys.platform == "linux" else "spawn")
        )
        self.skip: defaultdict[str, dict[int, Fault]] = defaultdict(dict)
        self._slot_bytes: dict[tuple[type, str], int] = {}
        self._seconds: dict[tuple[type, str], float] = {}
        self._generation = self._context.RawValue("q", 0)
        self._workers: dict[int, Worker] = {}
        self._slots: list[Slot] = []
        self._pending: deque[_Pending] = deque()
        # With a priority this runs before multiprocessing's exit handler, whose SIGTERM workers ignore.
        Finalize(self, _release, (self._workers, self._slots), exitpriority=10)

    def fetch(self, request: Request[T], upcoming: Iterable[Request[Any]] = ()) -> T:
        """Return the result of `request`, and start on the `upcoming` ones.

        The result's large arrays and tensors lie in a slot of shared memory, which is released when the last
        reference to them is dropped. A caller that holds too many slots gets copies instead. What was a
        `LazyArray` is expected to be dropped at once, and so is copied only when no slot can be spared.
        """
        if self.options.workers == 0:
            with borrowed_globals(), self.options.storage.in_use(), shortages_named(request):
                result = request.run(self._handlers[request.name], self.skip[request.name])
            safe_point()  # an interrupt may have been taken for a bad sample
            return result
        wanted = request, self._generation.value
        if self._pending and (self._pending[0].request, self._pending[0].generation) != wanted:
            self._abandon_pending()
        with self._in_one_piece(request):
            # The memory of idle slots is given back, as far as it may be needed for a larger result.
            spare = self._affordable_slots() - self._held_slots() - len(self._pending)
            for number in self._idle_slots()[max(0, spare) if _kind(request) in self._slot_bytes else 1 :]:
                self._slots[number].empty()
            if not self._pending:
                self._dispatch(request)
            self._prefetch(upcoming)
        self._wait_for(self._pending[0])
        done = self._pending.popleft()
        if not isinstance(done.answer, Contents):
            raise done.answer or RuntimeError(f"{request} was not carried out")
        # A caller may hold a third of the budget. The rest is for prefetching.
        held, most = self._held_slots(), min(_MAX_HELD_SLOTS, self._affordable_slots() // 3)
        copied: list[type] = [np.ndarray] if held >= most else []
        copied += [LazyArray] if held > _MAX_HELD_SLOTS else []
        return self._slots[done.slot].read(done.answer, copied)

    def map(self, requests: Sequence[Request[T]]) -> Iterator[T]:
        """Yield the result of each request, in order."""
        for number, request in enumerate(requests):
            yield self.fetch(request, (requests[later] for later in range(number + 1, len(requests))))

    def close(self) -> None:
        """End the workers and free the shared memory. A later `fetch` starts anew."""
        with shielded():
            self._pending.clear()
            _release(self._workers, self._slots)

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _in_one_piece(self, request: Request[Any]) -> Iterator[None]:
        """For work on the pipes. Should it fail half-way, nobody knows which answer comes next."""
        with shielded(), shortages_named(request):
            try:
                yield
            except BaseException:
                self.close()
                raise

    def _prefetch(self, upcoming: Iterable[Request[Any]]) -> None:
        self._collect_answers()
        depth = min(self.options.workers * REQUESTS_PER_WORKER, self._affordable_slots() - self._held_slots())
        for ahead, request in enumerate(upcoming, start=1):
            if ahead < len(self._pending):
                continue
            # The first result of a kind is made alone, as it may take up the whole budget.
            is_measured = {_kind(self._pending[0].request), _kind(request)} <= self._slot_bytes.keys()
            if not is_measured or len(self._pending) >= depth:
                return
            self._dispatch(request)

    def _affordable_slots(self) -> int:
        """Any slot may come to hold the largest result seen so far."""
        return self.options.max_bytes // max(self._slot_bytes.values(), default=1)

    def _held_slots(self) -> int:
        return sum(slot.is_held for slot in self._slots)

    def _idle_slots(self) -> list[int]:
        taken = {pending.slot for pending in self._pending}
        return [number for number, slot in enumerate(self._slots) if number not in taken and not slot.is_held]

    def _dispatch(self, request: Request[Any]) -> None:
        if not self._slots:
            count = self.options.workers * REQUESTS_PER_WORKER + _MAX_HELD_SLOTS + 1
            self._slots += [Slot() for _ in range(count)]
        slot, worker = self._idle_slots()[0], self._least_busy_worker()
        losses = Losses(request, self.skip[request.name], self.options.rank)
        self._pending.append(_Pending(request, slot, worker, self._generation.value, losses))
        self._send(self._pending[-1])

    def _least_busy_worker(self) -> int:
        """By the time that its requests will take, as one kind may cost many times another."""
        backlog = [0.0] * self.options.workers
        for pending in self._pending:
            if not pending.answered:
                backlog[pending.worker] += self._seconds.get(_kind(pending.request), 1.0)
        return backlog.index(min(backlog))

    def _send(self, pending: _Pending) -> None:
        if pending.worker not in self._workers:
            descriptors = [slot.descriptor for slot in self._slots]
            inheritance = Inheritance(self.options.imports, self.options.storage, self._handlers, descriptors)
            with naming_unpicklable(self.options.live_objects, "a worker", _WITHOUT_PICKLING):
                self._workers[pending.worker] = Worker(self._context, inheritance, self._generation)
        skip = self.skip[pending.request.name]
        self._workers[pending.worker].send(
            Message(pending.request, pending.slot, skip, pending.generation, pending.losses.trial)
        )

    def _abandon_pending(self) -> None:
        self._generation.value += 1
        for pending in self._pending:
            self._wait_for(pending)  # so that no worker writes into a slot that has been given out again
        self._pending.clear()

    def _wait_for(self, pending: _Pending) -> None:
        while not pending.answered:
            safe_point()
            worker = self._workers[pending.worker]
            wait([worker.pipe, worker.process.sentinel], SECONDS_TO_FINISH)
            with self._in_one_piece(pending.request):
                self._collect_answers()

    def _collect_answers(self) -> None:
        for number, worker in list(self._workers.items()):
            owed = deque(p for p in self._pending if p.worker == number and not p.answered)
            is_alive = worker.process.is_alive()  # asked first, so that its last answers are still read
            try:
                while owed and worker.pipe.poll():
                    self._note_answer(owed[0], *worker.pipe.recv())
                    owed.popleft()
            except (EOFError, OSError):
                is_alive = False
            if not is_alive or (owed and worker.is_hung(self.options.timeout)):
                self._replace(number, list(owed), hung=is_alive)

    def _note_answer(self, pending: _Pending, answer: Answer, seconds: float) -> None:
        pending.answered, pending.answer = True, answer
        if isinstance(answer, Contents):
            kind = _kind(pending.request)
            self._slot_bytes[kind] = max(self._slot_bytes.get(kind, 0), with_headroom(answer.total_bytes))
            self._seconds[kind] = (self._seconds.get(kind, seconds) + seconds) / 2

    def _replace(self, number: int, owed: list[_Pending], hung: bool) -> None:
        worker = self._workers.pop(number)
        board = Board.from_buffer_copy(worker.board)  # now, as the signal for the stack may wake the worker
        if hung:
            worker.print_stack()
        worker.kill()
        if owed:
            losses = owed[0].losses
            error = (
                losses.hung(board, self.options.timeout)
                if hung
                else losses.died(board, worker.process.exitcode)
            )
            owed[0].answered, owed[0].answer = error is not None, error
        for pending in owed:
            if not pending.answered:
                self._send(pending)


def _within_the_file_limit(options: PoolOptions) -> PoolOptions:
    """The same results come from fewer workers, or from none."""
    fixed = (_MAX_HELD_SLOTS + 1) * _FILES_PER_SLOT
    needed = fixed + options.workers * _FILES_PER_WORKER
    if not options.workers or (spare := files_to_spare(needed)) >= needed:
        return options
    workers = max(0, (spare - fixed) // _FILES_PER_WORKER)
    # Once, as a run builds many loaders, and with room for those.
    warn_of_first(
        "open files",
        f"The limit on open files leaves room for {workers} of a loader's {options.workers} workers. "
        f"For all, raise `ulimit -n` by {2 * needed + FILES_TO_GROW}.",
    )
    return dataclasses.replace(options, workers=workers)


def _kind(request: Request[Any]) -> tuple[type, str]:
    """Requests of one kind are expected to take a similar time and space."""
    return type(request), request.name


def _release(workers: dict[int, Worker], slots: list[Slot]) -> None:
    while workers:
        workers.popitem()[1].kill()
    while slots:
        slots.pop().close()

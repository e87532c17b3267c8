"""One pool of workers for all tasks. As the stream is computed, a lost worker is simply replaced."""

import logging
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from multiprocessing.util import Finalize

import numpy as np
import torch.multiprocessing

from uniloader.config import CfgNode
from uniloader.config.tasks import require_at_least, require_choice
from uniloader.loader.pipeline.collate import SURVEY, Fault, Job, Parcel, Producer
from uniloader.loader.workers.shared_memory import Contents, SharedSlot, with_headroom
from uniloader.loader.workers.worker import Answer, Order, Worker
from uniloader.utils.activity import NO_SAMPLE, Board
from uniloader.utils.errors import DataError
from uniloader.utils.global_rng import preserved_globals

logger = logging.getLogger(__name__)

SLOTS_PER_WORKER = 3
_POLL_SECONDS = 0.2
_MAX_BLAMELESS_LOSSES = 5
_MAX_HUNG_SAMPLES = 6  # of one batch; above the five records that one image often has


@dataclass
class _Pending:
    job: Job
    slot: int
    worker: int
    answered: bool = False
    answer: Answer = None
    suspects: set[int] = field(default_factory=set)
    """The samples at which a worker was lost while making this parcel."""
    hung_samples: int = 0


class WorkerPool:
    """Makes parcels ahead of need, in a ring of shared slots; with no workers, on demand and in process."""

    def __init__(self, cfg: CfgNode, producers: Mapping[str, Producer], rank: int) -> None:
        options = cfg.DATALOADER
        self._size = require_at_least(options, "NUM_WORKERS", 0)
        self._timeout = require_at_least(options, "SAMPLE_TIMEOUT", 0.01)
        self._budget = require_at_least(options, "PREFETCH_MB", 0) * 2**20
        method = require_choice(options, "START_METHOD", ("", "fork", "spawn", "forkserver"))
        self._context = torch.multiprocessing.get_context(
            method or ("fork" if sys.platform == "linux" else "spawn")
        )
        self._cfg, self._producers, self._rank = cfg, producers, rank
        self.blamed: defaultdict[str, dict[int, Fault]] = defaultdict(dict)
        self._blameless_losses = 0
        self._slot_bytes: dict[str, int] = {}
        self._seconds: dict[str, float] = {}
        self._generation = self._context.RawValue("q", 0)
        self._workers: dict[int, Worker] = {}
        self._slots: list[SharedSlot] = []
        self._pending: deque[_Pending] = deque()
        # With a priority this runs before multiprocessing's exit handler, whose SIGTERM workers ignore.
        Finalize(self, _release, (self._workers, self._slots), exitpriority=10)

    def fetch(self, job: Job, upcoming: Iterable[Job] = ()) -> Parcel:
        """The job's parcel, whose stacked images are valid until the next call."""
        if self._size == 0:
            return self._produce_here(job)
        if self._pending and self._pending[0].job != job:
            self._abandon_pending()
        self._empty_slots(first=self._depth() if job.task in self._slot_bytes else 1)
        if not self._pending:
            self._dispatch(job)
        self._prefetch(upcoming)
        self._wait_for(self._pending[0])
        done = self._pending.popleft()
        if not isinstance(done.answer, Contents):
            raise done.answer or RuntimeError(f"{job} was not carried out")
        return self._slots[done.slot].read(done.answer)

    def close(self) -> None:
        """End the workers and free the shared memory. A later `fetch` starts anew."""
        self._pending.clear()
        _release(self._workers, self._slots)

    def _produce_here(self, job: Job) -> Parcel:
        with preserved_globals():
            parcel = self._producers[job.task].produce(job, self.blamed[job.task])
        if parcel.pictures:
            parcel.stacked = np.empty(parcel.stacked_shape, dtype=np.uint8)
            parcel.stack_into(parcel.stacked)
        return parcel

    def _prefetch(self, upcoming: Iterable[Job]) -> None:
        self._collect_answers()
        for ahead, job in enumerate(upcoming, start=1):
            if ahead < len(self._pending):
                continue
            # A task's first batch is made alone, as it may take up the whole budget.
            is_measured = {self._pending[0].job.task, job.task} <= self._slot_bytes.keys()
            if not is_measured or len(self._pending) >= self._depth():
                return
            self._dispatch(job)

    def _depth(self) -> int:
        """How many parcels may be under way. Any slot may come to hold the largest batch seen so far."""
        return max(1, min(len(self._slots), self._budget // max(self._slot_bytes.values(), default=1)))

    def _empty_slots(self, first: int) -> None:
        """Give back the memory of the idle slots from `first` on, to make room for a larger batch."""
        taken = {pending.slot for pending in self._pending}
        for number in set(range(first, len(self._slots))) - taken:
            self._slots[number].empty()

    def _dispatch(self, job: Job) -> None:
        if not self._slots:
            self._slots += [SharedSlot() for _ in range(self._size * SLOTS_PER_WORKER)]
        taken = {pending.slot for pending in self._pending}
        slot = min(set(range(len(self._slots))) - taken)
        self._pending.append(_Pending(job, slot, self._least_busy_worker()))
        self._send(self._pending[-1])

    def _least_busy_worker(self) -> int:
        """By the time that its orders will take, as one task's batch may cost many times another's."""
        backlog = [0.0] * self._size
        for pending in self._pending:
            if not pending.answered:
                backlog[pending.worker] += self._seconds.get(pending.job.task, 1.0)
        return backlog.index(min(backlog))

    def _send(self, pending: _Pending) -> None:
        if pending.worker not in self._workers:
            self._workers[pending.worker] = Worker(
                self._context, self._cfg, self._producers, self._slots, self._generation
            )
        order = Order(pending.job, pending.slot, self.blamed[pending.job.task], self._generation.value)
        self._workers[pending.worker].send(order)

    def _abandon_pending(self) -> None:
        self._generation.value += 1
        for pending in self._pending:
            self._wait_for(pending)  # so that no worker writes into a slot that has been given out again
        self._pending.clear()

    def _wait_for(self, pending: _Pending) -> None:
        while not pending.answered:
            worker = self._workers[pending.worker]
            wait([worker.pipe, worker.process.sentinel], _POLL_SECONDS)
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
            if not is_alive or (owed and worker.is_hung(self._timeout)):
                self._replace(number, list(owed), hung=is_alive)

    def _note_answer(self, pending: _Pending, answer: Answer, seconds: float) -> None:
        pending.answered, pending.answer, self._blameless_losses = True, answer, 0
        if isinstance(answer, Contents) and pending.job.number != SURVEY:
            task = pending.job.task
            self._slot_bytes[task] = max(self._slot_bytes.get(task, 0), with_headroom(answer.total_bytes))
            self._seconds[task] = (self._seconds.get(task, seconds) + seconds) / 2

    def _replace(self, number: int, owed: list[_Pending], hung: bool) -> None:
        worker = self._workers.pop(number)
        board = Board.from_buffer_copy(worker.board)  # now, as the signal for the stack may wake the worker
        if hung:
            worker.print_stack()
        worker.kill()
        if owed:
            event = f"hung for {self._timeout:g} s" if hung else f"died with status {worker.process.exitcode}"
            self._account_for_loss(board, owed[0], event, hung)
        for pending in owed:
            if not pending.answered:
                self._send(pending)

    def _account_for_loss(self, board: Board, pending: _Pending, event: str, hung: bool) -> None:
        """A sample is blamed only if the retry ends at it too, so that kills from outside change nothing."""
        job = pending.job
        stage, key = board.stage.decode(), board.key.decode(errors="replace")
        index = board.index if stage else NO_SAMPLE
        sample = "no sample" if index == NO_SAMPLE else f"sample {key}" if key else f"record {index}"
        what = f"{sample}: a worker {event} in the stage {stage or 'idle'}"
        step = "" if job.step is None else f", step {job.step}"
        report = f"Rank {self._rank}, task {job.task}{step}, {what}"
        if index == NO_SAMPLE:
            self._blameless_losses += 1
            if self._blameless_losses >= _MAX_BLAMELESS_LOSSES:
                raise RuntimeError(f"{report}, and so did those before it. See their output above.")
        if index != NO_SAMPLE and index in pending.suspects:
            self.blamed[job.task][index] = Fault(index, key or None, f"{what}, twice.", blamed=True)
            logger.warning("%s, for the second time. The sample is left out from now on.", report)
            pending.hung_samples += hung
            if pending.hung_samples >= _MAX_HUNG_SAMPLES:  # the limit on the failure rate is hours away
                pending.answered = True
                pending.answer = DataError(
                    f"{report}, as for {_MAX_HUNG_SAMPLES - 1} other samples of that batch. Fix the code in "
                    "the stacks above or, if it is only slow, raise DATALOADER.SAMPLE_TIMEOUT."
                )
        else:
            pending.suspects.add(index)
            logger.warning("%s. A new worker tries again.", report)


def _release(workers: dict[int, Worker], slots: list[SharedSlot]) -> None:
    while workers:
        workers.popitem()[1].kill()
    while slots:
        slots.pop().close()

"""One worker process, from both sides of its pipe."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import torch

from uniloader.config.imports import import_all
from uniloader.io.storage.settings import StorageSettings
from uniloader.loader.workers.limits import shortages_named
from uniloader.loader.workers.losses import FORKING
from uniloader.loader.workers.request import Request, Skip, WorkerError
from uniloader.loader.workers.shared_memory import Contents, Slot, all_slots
from uniloader.utils import activity
from uniloader.utils.errors import UserError
from uniloader.utils.processes import die_with_parent, keep_freed_memory

# The parent decides when to stop. A signal to the whole group must not end a step half-way.
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_SECONDS_TO_FORK = 30
_STACK_SIGNAL = signal.SIGUSR2
_is_starting_worker = ContextVar("is_starting_worker", default=False)


def _before_fork() -> None:
    """A child that is no worker may go on reading the batches it inherits, and cannot say when it stops."""
    for slot in () if _is_starting_worker.get() else list(all_slots):
        slot.keep_if_held()


os.register_at_fork(before=_before_fork)


class Message(NamedTuple):
    """A request, with the slot for its result. One from an earlier `generation` is no longer wanted."""

    request: Request[Any]
    slot: int
    skip: Skip
    generation: int
    trial: Request[Any] | None
    """To run first: the part of the request at which the last worker was lost."""


Answer = Contents | Exception | None


@dataclass
class Inheritance:
    """What a worker starts with: shared as it is by a fork, and pickled with care for a spawn."""

    imports: Sequence[tuple[str, str]]
    storage: StorageSettings
    handlers: Any
    descriptors: Sequence[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        # The handlers stay bytes until the imports have defined their classes.
        descriptors = [DupFd(fd) for fd in self.descriptors]
        return Inheritance, (self.imports, self.storage, pickle.dumps(self.handlers), descriptors)

    def unpack(self) -> tuple[Mapping[str, Any], list[Slot]]:
        """Make this process ready to work, and return its handlers and slots."""
        self.storage.use_in_this_thread()
        self.storage.make_default()  # for the threads that users' code starts
        import_all(self.imports)
        handlers = pickle.loads(self.handlers) if isinstance(self.handlers, bytes) else self.handlers
        return handlers, [Slot(fd if isinstance(fd, int) else fd.detach()) for fd in self.descriptors]


class Worker:
    """The parent's handle on a worker, which answers messages in turn, each with the seconds that it took."""

    def __init__(self, context: Any, inheritance: Inheritance, generation: Any) -> None:
        self.board = context.RawValue(activity.Board)
        if context.get_start_method() == "fork":  # a spawned one may take minutes over its imports
            self.board.stage, self.board.is_timed = FORKING.encode(), True
            self.board.last_progress = time.monotonic() + _SECONDS_TO_FORK
        self.pipe, far_end = context.Pipe()
        # The kernel's notion of a parent is the thread that forked, and only the main one is sure to last.
        tied = threading.current_thread() is threading.main_thread()
        self.process = context.Process(
            target=_serve, args=(far_end, inheritance, self.board, generation, tied), daemon=True
        )
        token = _is_starting_worker.set(True)
        try:
            self.process.start()
        finally:
            _is_starting_worker.reset(token)
        far_end.close()

    def send(self, message: Message) -> None:
        """Add a message to the worker's queue."""
        try:
            self.pipe.send(message)
        except ConnectionError:  # it has died, which the wait for its answer will find and deal with
            self.process.kill()

    def is_hung(self, timeout: float) -> bool:
        """Whether it has made no progress for `timeout` seconds, in a stage that is timed."""
        return self.board.is_timed and time.monotonic() - self.board.last_progress > timeout

    def print_stack(self) -> None:
        """Have it write its threads' stacks to standard error."""
        os.kill(self.process.pid, _STACK_SIGNAL)
        self.process.join(0.1)

    def kill(self) -> None:
        """End the process, and close its pipe."""
        self.process.kill()
        self.process.join(5)  # one stuck in the kernel, as on a dead mount, must not hold up the run
        self.pipe.close()


def _serve(
    pipe: Connection, inheritance: Inheritance, board: activity.Board, generation: Any, tied: bool
) -> None:
    gc.freeze()  # the parent's garbage may hold CUDA objects, which abort when a fork frees them
    gc.set_threshold(2000)  # as from Python 3.13; below that, every batch's own objects start collections
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if tied:
        die_with_parent()
    faulthandler.register(_STACK_SIGNAL, file=2)
    torch.set_num_threads(1)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its idle threads spin on other workers' cores
    keep_freed_memory()
    activity.post_to(board)
    activity.enter("")
    parent: Any = multiprocessing.parent_process()
    handlers, slots = inheritance.unpack()
    while parent.sentinel not in wait([pipe, parent.sentinel]):
        try:
            message = pipe.recv()
            started = time.monotonic()
            answer = _answer(message, handlers, slots) if message.generation == generation.value else None
            pipe.send((answer, time.monotonic() - started))
        except (EOFError, ConnectionError):  # the parent has gone
            return


def _answer(message: Message, handlers: Mapping[str, Any], slots: Sequence[Slot]) -> Answer:
    request = message.request
    handler, board = handlers[request.name], activity.current()[1]
    try:
        with shortages_named(request):
            if message.trial:
                board.is_alone = True
                message.trial.run(handler, message.skip)
                board.is_alone = False
            return slots[message.slot].write(request.run(handler, message.skip))
    except UserError as error:
        return error
    except Exception as error:  # sent as text, since not every exception can be pickled
        summary = error if isinstance(error, WorkerError) else f"{request}: {error!r}"
        return WorkerError(f"{summary}\n\nIn the worker:\n{traceback.format_exc()}")
    finally:
        board.is_alone = False
        activity.turn_to(activity.NO_SAMPLE)
        activity.enter("")

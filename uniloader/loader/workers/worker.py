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
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import torch

from uniloader.config import CfgNode
from uniloader.loader.pipeline.collate import Fault, Job, Producer
from uniloader.loader.pipeline.stages import SampleError
from uniloader.loader.run_setup import prepare_process
from uniloader.loader.workers.shared_memory import Contents, SharedSlot
from uniloader.utils import activity
from uniloader.utils.errors import UserError
from uniloader.utils.processes import die_with_parent, keep_freed_memory

# The parent decides when to stop. A signal to the whole group must not end a step half-way.
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_STACK_SIGNAL = signal.SIGUSR2


class Order(NamedTuple):
    """A job, with the slot for its parcel. One from an earlier `generation` is no longer wanted."""

    job: Job
    slot: int
    blamed: Mapping[int, Fault]
    generation: int


Answer = Contents | Exception | None


class _Inherited:
    """What a worker starts with: shared as it is by a fork, and pickled with care for a spawn."""

    def __init__(self, cfg: CfgNode, producers: Any, descriptors: Sequence[Any]) -> None:
        self.cfg, self.producers, self.descriptors = cfg, producers, descriptors

    def __reduce__(self) -> tuple[Any, ...]:
        # The producers stay bytes until IMPORTS have defined their classes.
        return _Inherited, (self.cfg, pickle.dumps(self.producers), [DupFd(fd) for fd in self.descriptors])

    def unpack(self) -> tuple[Mapping[str, Producer], list[SharedSlot]]:
        prepare_process(self.cfg)
        producers = pickle.loads(self.producers) if isinstance(self.producers, bytes) else self.producers
        return producers, [SharedSlot(fd if isinstance(fd, int) else fd.detach()) for fd in self.descriptors]


class Worker:
    """The parent's handle on a worker, which answers orders in turn, each with the seconds that it took."""

    def __init__(
        self,
        context: Any,
        cfg: CfgNode,
        producers: Mapping[str, Producer],
        slots: Sequence[SharedSlot],
        generation: Any,
    ) -> None:
        self.board = context.RawValue(activity.Board)
        self.pipe, far_end = context.Pipe()
        inherited = _Inherited(cfg, producers, [slot.descriptor for slot in slots])
        # The kernel's notion of a parent is the thread that forked, and only the main one is sure to last.
        tied = threading.current_thread() is threading.main_thread()
        self.process = context.Process(
            target=_serve, args=(far_end, inherited, self.board, generation, tied), daemon=True
        )
        self.process.start()
        far_end.close()

    def send(self, order: Order) -> None:
        try:
            self.pipe.send(order)
        except ConnectionError:  # it has died, which the wait for its answer will find and deal with
            self.process.kill()

    def is_hung(self, timeout: float) -> bool:
        # Ordering a whole pass may rightly take long, and no sample would be to blame.
        is_timed = self.board.stage not in (b"", b"sample")
        return is_timed and time.monotonic() - self.board.last_progress > timeout

    def print_stack(self) -> None:
        os.kill(self.process.pid, _STACK_SIGNAL)
        self.process.join(0.1)

    def kill(self) -> None:
        self.process.kill()
        self.process.join(5)  # one stuck in the kernel, as on a dead mount, must not hold up the run
        self.pipe.close()


def _serve(
    pipe: Connection, inherited: _Inherited, board: activity.Board, generation: Any, tied: bool
) -> None:
    gc.freeze()  # the parent's garbage may hold CUDA objects, which abort when a fork frees them
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if tied:
        die_with_parent()
    faulthandler.register(_STACK_SIGNAL, file=2)
    torch.set_num_threads(1)
    keep_freed_memory()
    activity.post_to(board)
    producers, slots = inherited.unpack()
    parent: Any = multiprocessing.parent_process()
    while parent.sentinel not in wait([pipe, parent.sentinel]):
        try:
            order = pipe.recv()
            started = time.monotonic()
            answer = _answer(order, producers, slots) if order.generation == generation.value else None
            pipe.send((answer, time.monotonic() - started))
        except (EOFError, ConnectionError):  # the parent has gone
            return


def _answer(order: Order, producers: Mapping[str, Producer], slots: Sequence[SharedSlot]) -> Answer:
    try:
        return slots[order.slot].write(producers[order.job.task].produce(order.job, order.blamed))
    except UserError as error:
        return error
    except Exception as error:  # sent as text, since not every exception can be pickled
        summary = error if isinstance(error, SampleError) else f"task {order.job.task}: {error!r}"
        return SampleError(f"{summary}\n\nIn the worker:\n{traceback.format_exc()}")
    finally:
        activity.turn_to(activity.NO_SAMPLE)
        activity.enter("")

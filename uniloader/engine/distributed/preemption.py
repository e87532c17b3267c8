"""Stopping on a signal: it only sets a flag, and all ranks act on it at the same step."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from uniloader.utils import comm

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_received: list[int] = []


class Preempted(SystemExit):
    """Ends the process with the shell's status for the signal, which tells a scheduler that work remains."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return Preempted, (self.number,)


@contextmanager
def handling(numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install `handler` for the block. Only the main thread can, so elsewhere this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier or signal.SIG_DFL)


@contextmanager
def deferring_stop_signals() -> Iterator[None]:
    """Inside the block, a stop signal takes effect at the next `stop_if_asked`."""
    try:
        with handling(STOP_SIGNALS, lambda number, frame: _received.append(number)):
            yield
    finally:
        _received.clear()


def stop_if_asked() -> None:
    """Raise `Preempted` on every rank if any has had a stop signal. All ranks must call it."""
    number = torch.tensor(_received[-1] if _received else 0)
    if comm.get_world_size() > 1:
        dist.all_reduce(number, dist.ReduceOp.MAX, group=comm.cpu_group())
    if number:
        raise Preempted(int(number))

"""Threads that wait for remote files side by side, and what they share. None of it crosses a fork."""

import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from uniloader.io.storage.settings import storage_settings
from uniloader.utils import paths
from uniloader.utils.activity import still_alive

T = TypeVar("T")
R = TypeVar("R")

_PULSE_SECONDS = 0.2


def for_each_file(function: Callable[[str], R], locations: Sequence[str]) -> Iterator[R]:
    """`map`, with several remote files in flight at a time."""
    return ordered_map(function, locations, threaded=len(locations) > 1 and paths.is_url(locations[0]))


def ordered_map(function: Callable[[T], R], items: Iterable[T], threaded: bool) -> Iterator[R]:
    """`map`, if `threaded` with a bounded number of calls running ahead."""
    if not threaded:
        yield from map(function, items)
        return
    width = storage_settings().concurrency
    pending: deque[Future[R]] = deque()
    with thread_pool() as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= width:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


_this_thread = threading.local()


@contextmanager
def thread_pool() -> Iterator[ThreadPoolExecutor]:
    """Threads for one block. Its end does not wait for them, and `abandoned()` tells them to give up."""
    ended = threading.Event()
    pool = ThreadPoolExecutor(
        storage_settings().concurrency, "uniloader-read", lambda: setattr(_this_thread, "ended", ended)
    )
    try:
        yield pool
    finally:
        ended.set()
        pool.shutdown(wait=False, cancel_futures=True)


def abandoned() -> bool:
    """Whether nobody wants this thread's result any more."""
    return hasattr(_this_thread, "ended") and _this_thread.ended.is_set()


class _Pulse:
    def __init__(self) -> None:
        self.deadlines: dict[object, float] = {}
        self.lock = threading.Lock()
        self.beating = False

    def beat(self) -> None:
        while True:
            time.sleep(_PULSE_SECONDS)
            with self.lock:
                if not self.deadlines:
                    self.beating = False
                    return
                if time.monotonic() < max(self.deadlines.values()):
                    still_alive()


_pulse = _Pulse()


def _forget_pulse() -> None:
    global _pulse
    _pulse = _Pulse()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pulse)


@contextmanager
def waiting(seconds: float = float("inf")) -> Iterator[None]:
    """For up to `seconds`, this process is not to be taken for hung, however the block blocks."""
    pulse, ticket = _pulse, object()
    with pulse.lock:
        pulse.deadlines[ticket] = time.monotonic() + seconds
        if not pulse.beating:
            pulse.beating = True
            threading.Thread(target=pulse.beat, name="uniloader-pulse", daemon=True).start()
    try:
        yield
    finally:
        with pulse.lock:
            del pulse.deadlines[ticket]


class RecentValues(Generic[T]):
    """A per-process cache of the values used last. Threads that want the same value make it once.

    It holds at most `count` values. Above `min_count` it also keeps their `nbytes` within `max_bytes`.
    """

    def __init__(self, count: int, min_count: int = 0, max_bytes: int | None = None) -> None:
        self._limits = (count, min_count, max_bytes)
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentValues, self._limits

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if self._pid != os.getpid():
            self._reset()
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
            making = self._making.setdefault(key, threading.Lock())
        with making:
            with self._lock:
                if key in self._values:
                    return self._values[key]
            try:
                value = make()
                with self._lock:
                    self._values[key] = value
                    while self._is_too_full():
                        self._values.popitem(last=False)
                return value
            finally:
                self._making.pop(key, None)

    def _is_too_full(self) -> bool:
        count, min_count, max_bytes = self._limits
        if max_bytes is None or not min_count < len(self._values) <= count:
            return len(self._values) > count
        return sum(getattr(value, "nbytes", 0) for value in self._values.values()) > max_bytes

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._making: dict[Hashable, threading.Lock] = {}
        self._pid = os.getpid()

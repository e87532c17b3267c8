"""The threads and processes that scan shards for one rank."""

import gc
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol

from uniloader.config.imports import import_all
from uniloader.io.storage.concurrency import thread_pool
from uniloader.io.storage.settings import StorageSettings, storage_settings
from uniloader.utils.errors import ResourceError

# Below this much to scan, starting processes costs more than it saves. A spawned one must import torch.
_BYTES_TO_FORK, _BYTES_TO_SPAWN = 1 << 23, 1 << 28
_FIX = "Lower DATALOADER.NUM_WORKERS, or set it to 0 to see the cause. What has been indexed is kept."

Work = Callable[[Any], Any]


@dataclass(frozen=True)
class BuilderOptions:
    """The processes that a rank may start in order to index, and the `IMPORTS` that they need."""

    processes: int = 0
    start_method: str = ""
    rank: int = 0
    imports: Sequence[tuple[str, str]] = ()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Index with these options inside the block. Outside any, no process is started."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)


_in_use: ContextVar[BuilderOptions] = ContextVar("builder_options")


def builder_options() -> BuilderOptions:
    """The options that are in use."""
    return _in_use.get(BuilderOptions())


class Builders(Protocol):
    """Does jobs side by side, at most `capacity` at a time."""

    capacity: int

    def start(self, job: Any) -> None:
        """Begin a job."""

    def results(self, seconds: float) -> list[Any]:
        """Those of the jobs that have ended, after waiting up to `seconds` for one."""


@contextmanager
def builders(work: Work, jobs: int, size: int, threads: int) -> Iterator[Builders]:
    """Builders that call `work`, which must not raise. None goes on with another job after the block.

    Args:
        jobs, size: How many jobs there are, and their bytes in all.
        threads: For each process.
    """
    options = builder_options()
    method = options.start_method or ("fork" if sys.platform == "linux" else "spawn")
    count = 0 if multiprocessing.current_process().daemon else min(options.processes, jobs)
    with ExitStack() as stack:
        if count > 1 and size >= (_BYTES_TO_FORK if method == "fork" else _BYTES_TO_SPAWN):
            yield _Processes(work, count, threads, method, stack)
        else:
            yield _ThisProcess(work, threads, stack)


class _ThisProcess:
    def __init__(self, work: Work, threads: int, stack: ExitStack) -> None:
        self.capacity, self._work, self._results = threads, work, queue.SimpleQueue[Any]()
        self._pool = stack.enter_context(thread_pool()) if threads > 1 else None

    def start(self, job: Any) -> None:
        if self._pool:
            self._pool.submit(self._work, job).add_done_callback(self._results.put)
        else:  # where Ctrl-C reaches it
            self._results.put(self._work(job))

    def results(self, seconds: float) -> list[Any]:
        try:
            result = self._results.get(timeout=seconds)
        except queue.Empty:
            return []
        return [result.result() if self._pool else result]


class _Processes:
    """Each has its own pipe, so that the death of one is seen, and cannot hang the others."""

    def __init__(self, work: Work, count: int, threads: int, method: str, stack: ExitStack) -> None:
        self.capacity, self._context, self._stack = (
            count * threads,
            multiprocessing.get_context(method),
            stack,
        )
        self._count, self._jobs, self._processes = count, dict[Connection, int](), dict[Connection, Any]()
        # It stays bytes until the imports have defined its classes.
        inherited = work if method == "fork" else pickle.dumps(work)
        self._arguments = inherited, builder_options().imports, storage_settings()

    def start(self, job: Any) -> None:
        if len(self._jobs) < self._count and all(self._jobs.values()):
            self._add_process()
        pipe = min(self._jobs, key=self._jobs.__getitem__)
        self._jobs[pipe] += 1
        with suppress(ConnectionError):  # `results` will tell of its death
            pipe.send(job)

    def results(self, seconds: float) -> list[Any]:
        ready: list[Any] = wait(list(self._jobs), seconds)
        return [self._result(pipe) for pipe in ready]

    def _add_process(self) -> None:
        try:
            pipe, far_end = self._context.Pipe()
            self._stack.enter_context(pipe)
            with far_end:
                process = self._context.Process(target=_serve, args=(far_end, *self._arguments), daemon=True)  # type: ignore[attr-defined]
                self._stack.callback(_end, process)
                process.start()
        except OSError as error:
            raise ResourceError(f"cannot start a process to index with: {error}. {_FIX}") from error
        self._jobs[pipe], self._processes[pipe] = 0, process

    def _result(self, pipe: Connection) -> Any:
        self._jobs[pipe] -= 1
        try:
            return pipe.recv()
        except (EOFError, OSError):
            (process := self._processes[pipe]).join(5)
        raise ResourceError(
            f"an indexing process has died with code {process.exitcode}, as for want of memory. {_FIX}"
        )


def _end(process: Any) -> None:
    if process.pid is not None:
        process.kill()
        process.join(5)  # one stuck in the kernel, as on a dead mount, must not hold up the run


def _serve(
    pipe: Connection, work: Work | bytes, imports: Sequence[tuple[str, str]], storage: StorageSettings
) -> None:
    """Threads do the jobs, so that this one is free to end the process as soon as its parent is gone."""
    gc.freeze()  # the parent's garbage may hold CUDA objects, which abort when a fork frees them
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # the parent decides when to stop
        signal.signal(number, signal.SIG_IGN)
    storage.use_in_this_thread()
    import_all(imports)
    do, lock = pickle.loads(work) if isinstance(work, bytes) else work, threading.Lock()
    parent: Any = multiprocessing.parent_process()

    def answer(job: Any) -> None:
        try:
            result = do(job)
            with lock:
                pipe.send(result)
        except BaseException:  # a pool would keep it to itself, and the parent would wait for ever
            if parent.is_alive():
                traceback.print_exc()
            os._exit(1)

    with thread_pool() as pool, suppress(EOFError, ConnectionError):
        while parent.sentinel not in wait([pipe, parent.sentinel]):
            pool.submit(answer, pipe.recv())
    os._exit(0)  # without waiting for the threads

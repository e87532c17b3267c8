"""Who is at work on what. It only saves work: where locks fail or hold per node, several do the same."""

import errno
import fcntl
import math
import os
import time
from contextlib import AbstractContextManager
from pathlib import Path

from uniloader.io.storage.index_cache import unwritable_index

_PATIENCE_SECONDS = 30.0
_ROUNDS = 16


class Claims(AbstractContextManager["Claims"]):
    """Locks on single bytes of the empty file at `path`, which the system drops when their process dies.

    A process that is stopped or cut off keeps its own. So a job that has been refused for long has another
    byte, which lets one more process take it, and so on after ever longer waits.
    """

    def __init__(self, path: Path) -> None:
        self._refused_since: dict[bytes, float] = {}
        self._held: dict[bytes, int] = {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise unwritable_index(path, error) from error

    def __exit__(self, *exception: object) -> None:
        os.close(self._file)

    def take(self, job: bytes) -> bool:
        """Claim the `job`, which is named by a hash. Returns False if another process is at it."""
        waited = time.monotonic() - self._refused_since.setdefault(job, time.monotonic())
        turn = min(int(math.log2(1 + max(0, waited) / _PATIENCE_SECONDS)), _ROUNDS - 1)
        byte = int.from_bytes(job[:3]) * _ROUNDS + turn
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
        self._held[job] = byte
        return True

    def release(self, job: bytes) -> None:
        """Give up the claim on `job`, if it is held."""
        if job in self._held:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._held.pop(job))

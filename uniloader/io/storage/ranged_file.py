"""A seekable file over anything that can be read by ranges."""

import io
import math
import time
from collections.abc import Callable
from typing import Any, BinaryIO

_BUFFER = 1 << 13
_FIRST_BLOCK = 1 << 16
_LARGEST_BLOCK = 1 << 23
_SMALL_GAP = 1 << 20  # cheaper to read through than to ask again, unless the store is seen to be slow


def open_ranged(read: Callable[[int, int], bytes], size: int) -> BinaryIO:
    """A file of `size` bytes that `read(offset, length)` supplies, in blocks that grow while reads run on."""
    return io.BufferedReader(_RangedFile(read, size), _BUFFER)


class _RangedFile(io.RawIOBase):
    """It keeps two blocks, as a tar's reader goes back for a sample's text once it has seen the next one."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size = read, size
        self._position = self._furthest = 0
        self._blocks = [(0, memoryview(b""))]  # each one's start and bytes, the latest last
        self._latency, self._small_gap = math.inf, float(_SMALL_GAP)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readall(self) -> bytes:
        buffer = bytearray(max(0, self._size - self._position))
        done = 0
        while done < len(buffer) and (count := self.readinto(memoryview(buffer)[done:])):
            done += count
        return bytes(memoryview(buffer)[:done])

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        held = (found for found in self._blocks if 0 <= self._position - found[0] < len(found[1]))
        start, block = next(held, None) or self._fetch(len(buffer))
        part = block[self._position - start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        self._furthest = max(self._furthest, self._position)
        return len(part)

    def _fetch(self, wanted: int) -> tuple[int, memoryview]:
        start, latest = self._blocks[-1]
        runs_on = bool(latest) and start <= self._position < self._furthest + self._small_gap
        end, ahead = start + len(latest), min(2 * len(latest), _LARGEST_BLOCK) if runs_on else 0
        # A gap is fetched only within the next block: a clip's few frames must not cost all between them.
        first = end if runs_on and self._position < end + ahead else self._position
        # The buffered reader asks for the end of a large read apart, which must not pass for reading on.
        length = min(max(self._position - first + wanted + _BUFFER, ahead, _FIRST_BLOCK), self._size - first)
        started = time.monotonic()
        block = first, memoryview(self._read(first, length))
        self._latency = min(self._latency, seconds := time.monotonic() - started)
        if length >= _SMALL_GAP and seconds > self._latency:  # the bytes that arrive in a request's time
            gap = length * self._latency / (seconds - self._latency)
            self._small_gap = min(_SMALL_GAP, max(_FIRST_BLOCK, gap))
        self._blocks = [(start, latest), block] if len(latest) <= _LARGEST_BLOCK else [block]
        self._furthest = self._position
        return block

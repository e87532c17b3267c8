"""A seekable file over anything that can be read by ranges."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO

_FIRST_BLOCK = 1 << 16
_LARGEST_BLOCK = 1 << 23
_SMALL_GAP = 1 << 20  # cheaper to read through than to ask again


def open_ranged(read: Callable[[int, int], bytes], size: int) -> BinaryIO:
    """A file of `size` bytes that `read(offset, length)` supplies, in blocks that grow while reads run on."""
    return io.BufferedReader(_RangedFile(read, size))


class _RangedFile(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size = read, size
        self._position = self._block_start = 0
        self._block = memoryview(b"")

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
        gap = self._position - self._block_start - len(self._block)
        if self._position < self._block_start or gap >= 0:
            ahead = min(2 * len(self._block), _LARGEST_BLOCK) if 0 <= gap < _SMALL_GAP else 0
            length = min(max(len(buffer), ahead, _FIRST_BLOCK), self._size - self._position)
            self._block, self._block_start = memoryview(self._read(self._position, length)), self._position
        part = self._block[self._position - self._block_start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

"""Large arrays that cost no more passes over memory than they must."""

import math
import weakref
from typing import Any

import numpy as np
import torch

_MAX_SPARE_BUFFERS, _MAX_LENT_BUFFERS = 2, 8


class Buffers:
    """Arrays whose memory is used again once nothing refers to it. Fresh pages are slow to get.

    It takes no callback when an array is dropped, as Python would swallow a Ctrl-C that arrives in one.
    """

    def __init__(self) -> None:
        self._spare: list[Any] = []
        self._lent: list[tuple[weakref.ref[Any], Any]] = []

    def take(self, shape: tuple[int, ...], dtype: type) -> Any:
        """An uninitialised array, in recycled memory where some fits."""
        lent, self._lent = self._lent[-_MAX_LENT_BUFFERS:], []
        for user, memory in lent:
            if user() is None:
                self._spare.append(memory)
            else:
                self._lent.append((user, memory))
        size = math.prod(shape) * np.dtype(dtype).itemsize
        fitting = [number for number, spare in enumerate(self._spare) if size <= len(spare) <= 2 * size]
        # With room for a larger batch, which costs nothing until it is touched.
        memory = self._spare.pop(fitting[-1]) if fitting else np.empty(size + size // 3, dtype=np.uint8)
        del self._spare[:-_MAX_SPARE_BUFFERS]
        # Through a memoryview, every view and tensor of the array keeps the array itself alive.
        array: Any = np.frombuffer(memory[:size].data, dtype=dtype)
        self._lent.append((weakref.ref(array), memory))
        return array.reshape(shape)


class LazyArray:
    """An array that is not made until its place is known. It leaves a worker as an ordinary array."""

    shape: tuple[int, ...]
    dtype: Any
    """NumPy's or, for one that is to leave as a tensor, torch's."""

    def write_into(self, out: Any) -> None:
        """Fill `out`, which has this shape and type."""
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        empty: Any = torch.empty if isinstance(self.dtype, torch.dtype) else np.empty
        self.write_into(out := empty(self.shape, dtype=self.dtype))
        return np.asarray(out)

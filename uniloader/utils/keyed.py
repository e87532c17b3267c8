"""Random numbers that are computed from a key instead of accumulated in a state.

Saved loader states depend on `hash_key`, `draw_key` and `Permutation`: their values may never change.
"""

import hashlib
from collections.abc import Sequence
from typing import overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FEISTEL_ROUNDS = 8
# A Feistel network over a handful of bits mixes poorly, so short orders are sorted by hash instead.
_LARGEST_SORTED = 4096


def hash_key(*parts: int | str) -> int:
    """Return a 64-bit hash of the parts, the same in every process and release."""
    text = ""
    for part in parts:
        text += f"s{len(part)}:{part}" if isinstance(part, str) else f"i{int(part)};"
    digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def keyed_rng(*parts: int | str) -> np.random.Generator:
    """Return a generator whose draws depend on the parts alone."""
    return np.random.Generator(np.random.PCG64(hash_key(*parts)))


def draw_key(rng: np.random.Generator) -> int:
    """Draw a key from the generator's raw bits, the one stream that NumPy promises to keep."""
    return int(rng.bit_generator.random_raw())


def mix(values: ArrayLike, key: int) -> NDArray[np.uint64]:
    """Return a keyed 64-bit hash of each integer (the SplitMix64 finaliser)."""
    bits = np.atleast_1d(values).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


class LazyOrder(Sequence[int]):
    """A sequence of indices that computes only those asked for. Subclasses give `__len__` and `take`."""

    def take(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the entries at `positions`, all of which are in range."""
        raise NotImplementedError

    @overload
    def __getitem__(self, position: int) -> int: ...
    @overload
    def __getitem__(self, position: slice) -> list[int]: ...
    def __getitem__(self, position: int | slice) -> int | list[int]:
        if isinstance(position, slice):
            return self.take(np.arange(*position.indices(len(self)), dtype=np.int64)).tolist()
        return int(self.take(np.array([range(len(self))[position]], dtype=np.int64))[0])


class Permutation(LazyOrder):
    """A keyed shuffle of `range(size)` in constant memory."""

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._keys = [hash_key(key, round_index) for round_index in range(_FEISTEL_ROUNDS)]
        self._half_bits = np.uint64(((size - 1).bit_length() + 1) // 2)
        self._sorted = None
        if size <= _LARGEST_SORTED:
            self._sorted = np.argsort(mix(np.arange(size), self._keys[0]), kind="stable")

    def __len__(self) -> int:
        return self._size

    def take(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._sorted is not None:
            return self._sorted[positions]
        values = self._encrypt(positions.astype(np.uint64))
        # The network permutes up to four times as many values; walking on lands back inside.
        while (outside := values >= self._size).any():
            values[outside] = self._encrypt(values[outside])
        return values.astype(np.int64)

    def _encrypt(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        mask = (np.uint64(1) << self._half_bits) - np.uint64(1)
        left, right = values >> self._half_bits, values & mask
        for key in self._keys:
            left, right = right, left ^ (mix(right, key) & mask)
        return (left << self._half_bits) | right

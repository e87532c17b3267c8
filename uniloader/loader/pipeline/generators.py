"""A batch's random generators, seeded all at once. One by one, NumPy's seeding costs more than the draws."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator, SeedSequence
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import NDArray

from uniloader.utils.keyed import hash_key

Words = NDArray[np.uint32]

_POOL = 4


def keyed_rngs(keys: Sequence[int]) -> list[Generator]:
    """Return `keyed_rng(key)` for each of the `keys`."""
    entropies = [hash_key(key) for key in keys]
    seeds: list[Any] = list(map(_Seed, entropies, _states(entropies)))
    return [Generator(PCG64(seed)) for seed in seeds]


class _Seed(ISpawnableSeedSequence):
    """Acts as `SeedSequence(entropy)`, which it makes only if more than the generator's `state` is wanted."""

    def __init__(self, entropy: int, state: NDArray[np.uint64]) -> None:
        self.entropy, self._state = entropy, state

    @functools.cached_property
    def _sequence(self) -> SeedSequence:
        return SeedSequence(self.entropy)

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        is_known = n_words == len(self._state) and dtype is np.uint64
        return self._state.copy() if is_known else self._sequence.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._sequence.spawn(n_children)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sequence, name)

    def __reduce__(self) -> Any:
        return self._sequence.__reduce__()


def _powers(first: int, factor: int, count: int) -> Words:
    return np.array([[first * factor**n % 2**32] for n in range(count + 1)], np.uint32)


# The constants of `SeedSequence`, whose results NumPy promises to keep.
_INTO_POOL, _OUT_OF_POOL = _powers(0x43B0D7E5, 0x931E8875, _POOL**2), _powers(0x8B51F9DD, 0x58F38DED, 8)
_OWN_SHARE, _OTHERS_SHARE = np.uint32(0xCA01F9DD), np.uint32(0x4973F715)


def _states(entropies: Sequence[int]) -> NDArray[np.uint64]:
    """A row of `SeedSequence(entropy).generate_state(4, np.uint64)` for each of the 64-bit `entropies`."""
    pool = np.zeros((_POOL, len(entropies)), np.uint32)
    pool[:2] = np.array(entropies, "<u8").view("<u4").reshape(-1, 2).T
    pool = _hashed(pool, _INTO_POOL[: _POOL + 1])
    for source in range(_POOL):
        others, first = [n for n in range(_POOL) if n != source], _POOL + (_POOL - 1) * source
        hashed = _hashed(pool[source], _INTO_POOL[first : first + _POOL])
        pool[others] = _folded(_OWN_SHARE * pool[others] - _OTHERS_SHARE * hashed)
    words = _hashed(np.concatenate([pool, pool]), _OUT_OF_POOL)
    return np.ascontiguousarray(words.T, "<u4").view("<u8").astype(np.uint64)


def _hashed(words: Words, constants: Words) -> Words:
    """Each row has the next of the `constants`."""
    return _folded((words ^ constants[:-1]) * constants[1:])


def _folded(words: Any) -> Words:
    return words ^ (words >> np.uint32(16))

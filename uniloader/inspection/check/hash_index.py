"""Finding 64-bit hashes that differ in few bits, without comparing all pairs."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

MAX_DISTANCE = 10

_QUARTERS = 4
_VALUES = 1 << 16
_QUERIES_AT_ONCE = 256
_BIT_COUNTS = (
    np.unpackbits(np.arange(_VALUES, dtype=np.uint16).view(np.uint8)).reshape(-1, 16).sum(1, np.uint8)
)


def bit_counts(values: NDArray[np.uint64]) -> NDArray[np.uint8]:
    if hasattr(np, "bitwise_count"):  # from NumPy 2
        return np.bitwise_count(values)
    return _BIT_COUNTS[np.ascontiguousarray(values).view(np.uint16)].reshape(-1, _QUARTERS).sum(1, np.uint8)


class HashIndex:
    """Multi-index hashing: hashes that are near must be nearer still in one of their four quarters."""

    def __init__(self, hashes: ArrayLike, max_distance: int = MAX_DISTANCE) -> None:
        hashes = np.asarray(hashes, np.uint64)
        self._size, self._max_distance = len(hashes), max_distance
        self._tables = []
        for quarter in range(_QUARTERS):
            values = _quarter(hashes, quarter)
            rows = np.argsort(values)
            counts = np.bincount(values, minlength=_VALUES)
            # Were each quarter to differ in one bit more than this, the sum would be above `max_distance`.
            flips = np.flatnonzero(_BIT_COUNTS.astype(int) <= (max_distance - quarter) // _QUARTERS)
            self._tables.append((rows, hashes[rows], np.cumsum(counts) - counts, counts, flips))

    def near(self, queries: ArrayLike) -> NDArray[np.int64]:
        """Every (row of `queries`, row of the index) within the distance, once and in order."""
        queries = np.asarray(queries, np.uint64)
        pairs = [np.empty(0, np.int64)]
        for first in range(0, len(queries), _QUERIES_AT_ONCE):
            block = queries[first : first + _QUERIES_AT_ONCE]
            for quarter, (rows, hashes, starts, counts, flips) in enumerate(self._tables):
                buckets = (_quarter(block, quarter)[:, None] ^ flips).ravel()
                sizes = counts[buckets]
                per_query = sizes.reshape(len(block), -1).sum(axis=1)
                places = np.repeat(starts[buckets] - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())
                distances = bit_counts(hashes[places] ^ np.repeat(block, per_query))
                hits = np.flatnonzero(distances <= self._max_distance)
                askers = first + np.searchsorted(np.cumsum(per_query), hits, side="right")
                pairs.append(askers * self._size + rows[places[hits]])
        return np.column_stack(np.divmod(np.unique(np.concatenate(pairs)), max(self._size, 1)))


def _quarter(hashes: NDArray[np.uint64], quarter: int) -> NDArray[np.int64]:
    return (hashes >> np.uint64(16 * quarter)).astype(np.uint16).astype(np.int64)

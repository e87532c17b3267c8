"""Which records of a dataset are stored together.

A sharded dataset has `shard_sizes()`, the lengths of consecutive runs of indices, or else `shard_ids()`, a
number for each record. A wrapper has both, and returns None from one that does not apply.
"""

import numpy as np
from numpy.typing import NDArray


def shard_sizes_of(dataset: object) -> NDArray[np.int64] | None:
    """The lengths of the shards, or None unless they are known to be consecutive runs."""
    return _answer(dataset, "shard_sizes")


def shard_ids_of(dataset: object) -> NDArray[np.int64] | None:
    """The shard of each record, or None for a dataset without shards."""
    sizes = shard_sizes_of(dataset)
    return _answer(dataset, "shard_ids") if sizes is None else np.repeat(np.arange(len(sizes)), sizes)


def _answer(dataset: object, method: str) -> NDArray[np.int64] | None:
    values = getattr(dataset, method)() if hasattr(dataset, method) else None
    return None if values is None else np.asarray(values, dtype=np.int64)

"""The plain orders: a shuffle, the dataset's own order, a fixed part, and a shuffle by shards."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from uniloader.config import SAMPLERS
from uniloader.samplers.lanes import Lanes
from uniloader.samplers.orders import ComputedOrder, Indices, Shards
from uniloader.structures import Dataset
from uniloader.utils.errors import ConfigError
from uniloader.utils.keyed import LazyOrder, Permutation, draw_key, hash_key


class _SizedSampler:
    """A sampler whose passes have `_size` records, by default all of the dataset's."""

    def __init__(self, dataset: Dataset) -> None:
        self._size = len(dataset)

    def __len__(self) -> int:
        return self._size


@SAMPLERS.register(built_in=True)
class ShuffleSampler(_SizedSampler):
    """Visits every record once per pass, in a shuffled order that takes constant memory."""

    def order(self, pass_index: int, rng: Generator) -> Sequence[int]:
        return Permutation(self._size, draw_key(rng))


@SAMPLERS.register(built_in=True)
class SequentialSampler(_SizedSampler):
    """Visits the records in the dataset's order. A tail that does not fill a batch is never seen."""

    def order(self, pass_index: int, rng: Generator) -> Sequence[int]:
        return range(self._size)


@SAMPLERS.register(built_in=True)
class LimitedSampler(_SizedSampler):
    """Visits the same random `limit` records in every pass, each time in a new order.

    Args:
        limit: The number of records, over all ranks. Below 1, there is no limit.
    """

    def __init__(self, dataset: Dataset, limit: int = 0, stream_key: int = 0) -> None:
        self._size = min(limit, len(dataset)) if limit >= 1 else len(dataset)
        self._records, self.stream_key = len(dataset), stream_key

    def order(self, pass_index: int, rng: Generator) -> LazyOrder:
        choice = Permutation(self._records, hash_key(self.stream_key, "limited"))
        shuffle = Permutation(self._size, draw_key(rng))
        return ComputedOrder(self._size, lambda positions: choice.take(shuffle.take(positions)))

    def passes_of_rows(self, pass_index: int, positions: Indices) -> Indices:
        """Return 0 for each position while there is a limit, so that packed rows keep their records."""
        return np.full_like(positions, pass_index * (self._size == self._records))


@SAMPLERS.register(built_in=True)
class ShardShuffleSampler(_SizedSampler):
    """Shuffles the shards, then the records within each window of shards. For slow storage and row groups.

    Args:
        window: The number of shards that are mixed. More gives a better shuffle and more scattered reads.
        lanes: Cut each global batch into so many parts, each with its own shards and window. With a multiple
            of the number of ranks, a rank reads only its own shards. The order does not depend on the ranks.
    """

    def __init__(
        self, dataset: Dataset, window: int = 4, lanes: int = 1, batch_size: int | None = None
    ) -> None:
        if window < 1:
            raise ConfigError(f"WINDOW is {window}. Give the number of shards to mix, at least 1.")
        if lanes > 1 and batch_size is None:
            raise ConfigError("LANES are parts of a batch. Give batch_size too.")
        super().__init__(dataset)
        self._shards, self._window, self._lanes = Shards(dataset), window, Lanes(lanes, batch_size or 1)
        self.lane_count, self.shards_per_lane = lanes, self._shards.open_at_once(window)

    @functools.cached_property
    def fingerprint(self) -> Callable[[], str] | None:
        """Gives its options in words. None for one lane, as the states of the first release have none."""
        return self._in_words if self.lane_count > 1 else None

    def order(self, pass_index: int, rng: Generator) -> LazyOrder:
        dealt = self._shards.shuffled(self._window, draw_key(rng), self.lane_count)
        in_batches = self._size - self._size % self._lanes.batch_size

        def compute(positions: Indices) -> Indices:
            lanes, turns = self._lanes.seats(positions)
            return dealt.take(np.where(positions < in_batches, turns * self.lane_count + lanes, positions))

        return ComputedOrder(self._size, compute)

    def _in_words(self) -> str:
        return f"window {self._window}{self._lanes.in_words()}"

"""Short passes over a fixed part of a dataset."""

from numpy.random import Generator

from uniloader.config import SAMPLERS
from uniloader.samplers.orders import ComputedOrder
from uniloader.structures import Dataset
from uniloader.utils.keyed import LazyOrder, Permutation, draw_key, hash_key


@SAMPLERS.register(built_in=True)
class LimitedSampler:
    """The same random `limit` records in every pass, each time in a new order.

    Args:
        limit: Counted over all ranks. Below 1, there is no limit.
    """

    def __init__(self, dataset: Dataset, limit: int = 0, stream_key: int = 0) -> None:
        self._size = min(limit, len(dataset)) if limit >= 1 else len(dataset)
        self._records, self.stream_key = len(dataset), stream_key

    def __len__(self) -> int:
        return self._size

    def order(self, pass_index: int, rng: Generator) -> LazyOrder:
        choice = Permutation(self._records, hash_key(self.stream_key, "limited"))
        shuffle = Permutation(self._size, draw_key(rng))
        return ComputedOrder(self._size, lambda positions: choice.take(shuffle.take(positions)))

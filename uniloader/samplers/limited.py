"""Short passes over a fixed part of a dataset."""

from numpy.random import Generator

from uniloader.config import SAMPLERS
from uniloader.samplers.orders import ComputedOrder
from uniloader.structures import Dataset
from uniloader.utils.keyed import LazyOrder, Permutation, draw_key, hash_key


@SAMPLERS.register()
class LimitedSampler:
    """The same random `limit` records in every pass, each time in a new order.

    Args:
        limit: Counted over all ranks. Below 1, there is no limit.
    """

    def __init__(self, dataset: Dataset, limit: int = 0, stream_key: int = 0) -> None:
        self._size = min(limit, len(dataset)) if limit >= 1 else len(dataset)
        self._choice = Permutation(len(dataset), hash_key(stream_key, "limited"))

    def __len__(self) -> int:
        return self._size

    def order(self, pass_index: int, rng: Generator) -> LazyOrder:
        shuffle = Permutation(self._size, draw_key(rng))
        return ComputedOrder(self._size, lambda positions: self._choice.take(shuffle.take(positions)))

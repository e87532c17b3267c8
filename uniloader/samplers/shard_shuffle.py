"""A shuffle that keeps few shards in use at a time."""

from numpy.random import Generator

from uniloader.config import SAMPLERS
from uniloader.samplers.orders import Shards
from uniloader.structures import Dataset
from uniloader.utils.errors import ConfigError
from uniloader.utils.keyed import LazyOrder, draw_key


@SAMPLERS.register(built_in=True)
class ShardShuffleSampler:
    """Shuffles the shards, then the records within each window of shards. For slow storage and row groups.

    Args:
        window: The number of shards that are mixed. More gives a better shuffle and more scattered reads.
    """

    def __init__(self, dataset: Dataset, window: int = 4) -> None:
        if window < 1:
            raise ConfigError(f"WINDOW is {window}. Give the number of shards to mix, at least 1.")
        self._size = len(dataset)
        self._shards = Shards(dataset)
        self._window = window

    def __len__(self) -> int:
        return self._size

    def order(self, pass_index: int, rng: Generator) -> LazyOrder:
        return self._shards.shuffled(self._window, draw_key(rng))

"""A new order on every pass."""

from collections.abc import Sequence

from numpy.random import Generator

from uniloader.config import SAMPLERS
from uniloader.structures import Dataset
from uniloader.utils.keyed import Permutation, draw_key


@SAMPLERS.register(built_in=True)
class ShuffleSampler:
    """Every record once per pass, in a keyed order that takes constant memory."""

    def __init__(self, dataset: Dataset) -> None:
        self._size = len(dataset)

    def __len__(self) -> int:
        return self._size

    def order(self, pass_index: int, rng: Generator) -> Sequence[int]:
        return Permutation(self._size, draw_key(rng))

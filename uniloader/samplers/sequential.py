"""The dataset's own order."""

from collections.abc import Sequence

from numpy.random import Generator

from uniloader.config import SAMPLERS
from uniloader.structures import Dataset


@SAMPLERS.register(built_in=True)
class SequentialSampler:
    """Every record in order. A tail that does not fill a batch is never seen."""

    def __init__(self, dataset: Dataset) -> None:
        self._size = len(dataset)

    def __len__(self) -> int:
        return self._size

    def order(self, pass_index: int, rng: Generator) -> Sequence[int]:
        return range(self._size)

"""Datasets that are made of others. They are told by class, as a user's own may use any attribute name."""

from abc import ABC, abstractmethod
from typing import Any

from uniloader.structures.contracts import Dataset


class Wrapper(ABC):
    """A dataset whose records are held by others."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def locate(self, index: int) -> tuple[Dataset, int]:
        """Return the dataset one level down that has this record, and its index there."""


class Joined(Wrapper):
    """A dataset that is its `parts`, one after another."""

    parts: list[Dataset]


def members_of(dataset: Dataset) -> list[Dataset]:
    """The datasets that were listed to be read as this one, or else itself."""
    return dataset.parts if isinstance(dataset, Joined) else [dataset]


def locate(dataset: Any, index: int) -> tuple[Dataset, int]:
    """The dataset that really holds a record, behind any wrappers, and the record's index there."""
    while isinstance(dataset, Wrapper):
        dataset, index = dataset.locate(index)
    return dataset, index

"""A user's map-style dataset, read one item at a time."""

import copy
import functools
import operator
import sys
import traceback
from typing import Any

from PIL import Image

from uniloader.datasets.base import spread_indices
from uniloader.datasets.own.items import ItemReader
from uniloader.structures import Metadata, Record
from uniloader.utils.errors import DataError

_ITEMS_TRIED = 8


class OwnDataset:
    """A proxy of `dataset` whose items are records. `as_records` makes one.

    Only an item can tell whether a dataset gives records already, and the parent process reads none. So the
    proxy stands in for those that do as well, and must pass for them: it has their attributes, the name of
    their class, and their answer to `isinstance`.
    """

    _dataset: Any
    _reader: ItemReader

    def __init__(self, dataset: Any, reader: ItemReader) -> None:
        self.__dict__.update(_dataset=dataset, _reader=reader)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Record:
        try:
            position = operator.index(index)
        except TypeError:  # such as a slice, by which the user's own components may ask
            return self._dataset[index]
        item = read_item(self._dataset, index)
        return self._reader.record(item, position if position >= 0 else position + len(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "metadata" and self._reader.classes:
            return self._reader.metadata
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._dataset)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_records, (self._dataset, self._reader)

    def __copy__(self) -> "OwnDataset":
        return as_records(copy.copy(self._dataset), self._reader)


def as_records(dataset: Any, reader: ItemReader) -> OwnDataset:
    """Return the proxy of `dataset`."""
    return _proxy_class(type(dataset).__name__)(dataset, reader)


@functools.cache
def _proxy_class(name: str) -> type[OwnDataset]:
    return type(name, (OwnDataset,), {})


def has_metadata(dataset: Any) -> bool:
    """Whether `dataset` describes itself with a `Metadata`."""
    return isinstance(getattr(dataset, "metadata", None), Metadata)


def read_item(dataset: Any, index: int) -> Any:
    """`dataset[index]`, with a `DataError` for the broken files that decoders do not report by `OSError`.

    A dataset that gives records was written for us, and raises that itself.
    """
    try:
        return dataset[index]
    except (SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        if not _is_from_a_decoder(error) or gives_records(dataset):
            raise
        raise DataError(f"its picture cannot be decoded ({error}).") from error


def _is_from_a_decoder(error: Exception) -> bool:
    """Pillow has a class for it. `torchvision.io` has none, so the traceback must tell."""
    if not isinstance(error, RuntimeError):
        return True
    decoders = getattr(sys.modules.get("torchvision.io.image"), "__dict__", None)
    return any(frame.f_globals is decoders for frame, _ in traceback.walk_tb(error.__traceback__))


def gives_records(dataset: Any) -> bool:
    """Whether the first of a few items that can be read is a `Record`."""
    for index in spread_indices(len(dataset), _ITEMS_TRIED):
        try:
            return isinstance(dataset[index], Record)
        except Exception:  # the stream raises it again, and names the sample
            continue
    return False

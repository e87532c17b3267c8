"""What a dataset's lengths depend on, as text: a change in any of it must miss the cache."""

import functools
import inspect
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from uniloader.datasets.base import IndexedDataset, fingerprint_of, spread_indices
from uniloader.datasets.own.listed import ListedRecords
from uniloader.datasets.shards.huggingface import HuggingFaceDataset
from uniloader.io.images.media import each_image, location_of, media_of, remote_url
from uniloader.loader.lengths.measure import DRAWS, Measurer
from uniloader.loader.workers.request import Request, Skip
from uniloader.structures import Dataset, Record
from uniloader.structures.contracts import Joined, Wrapper
from uniloader.structures.traits import DatasetTraits
from uniloader.utils import activity

_RECORDS_READ, _RECORDS_MEASURED = 1024, 16
_PARTS_OF_A_VALUE, _PARTS_OF_A_FIELD, _DEPTH = 100_000, 4000, 12


@dataclass(frozen=True)
class SurveyRequest(Request[tuple[str, int]]):
    """Asks a `Measurer` for a digest of its dataset, and for the number of draws that each record needs.

    A fingerprint does not cover the files of images, nor all of a user's dataset. So it also takes in some
    records, the sizes of their files, and the lengths of a few.
    """

    def run(self, handler: Measurer, skip: Skip) -> tuple[str, int]:
        dataset = handler.read.dataset.component

        def records(indices: Sequence[int]) -> Iterator[Record]:  # one by one, as they may hold pixels
            items = (handler.read.at([index], skip)[0] for index in indices)
            return (item.record for item in items if item.fault is None)

        reach, first = len(dataset), range(min(len(dataset), _RECORDS_MEASURED))
        if handler.read.dataset.default_sampler and not any(map(_file_sizes, records(first))):
            reach = len(first)  # shards are slow to read at random, and their own stamps cover their images
        some = spread_indices(reach, _RECORDS_MEASURED)
        once = [length[:2] for length in handler(some, 1, skip)]
        often = handler(some, DRAWS, skip) if handler.may_draw else once
        digest = xxhash.xxh3_128(repr([*_versions(dataset), len(dataset), once]).encode())
        for record in records(spread_indices(reach, _RECORDS_READ)):
            digest.update(f"{_content(record)}{_file_sizes(record)}".encode())
        return digest.hexdigest(), 1 if once == [length[:2] for length in often] else DRAWS


def described(value: Any) -> str:
    """Return a digest that changes with a value's content and with its code, and is alike in any process."""
    return _digest(_parts(value, _DEPTH, into_objects=True), _PARTS_OF_A_VALUE)


def _content(record: Record) -> str:
    """Without what objects hold, which may be open files."""
    fields = (own for own in vars(record).values() if own is not None)
    return "".join(_digest(_parts(own, _DEPTH, into_objects=False), _PARTS_OF_A_FIELD) for own in fields)


def _digest(parts: Iterator[object], most: int) -> str:
    return xxhash.xxh3_64_hexdigest(ascii([*itertools.islice(parts, most)]).encode())


def _parts(value: Any, depth: int, into_objects: bool) -> Iterator[object]:
    if isinstance(value, str | int | float | None | np.generic):
        yield value
    elif isinstance(value, bytes | Image.Image):
        yield len(value) if isinstance(value, bytes) else value.size
    elif isinstance(value, np.ndarray | torch.Tensor):
        yield tuple(value.shape), str(value) if into_objects else None
    elif depth:
        for member in _members(value, into_objects):
            yield from _parts(member, depth - 1, into_objects)
        yield None


def _members(value: Any, into_objects: bool) -> Any:
    if isinstance(value, Mapping):
        return itertools.chain.from_iterable(value.items())
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Set):
        return sorted(map(described, value))
    if isinstance(value, re.Pattern | os.PathLike):
        return (value.pattern, value.flags) if isinstance(value, re.Pattern) else [os.fspath(value)]
    if not into_objects:
        return [type(value).__name__, getattr(value, "location", None)]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isfunction(value):
        return _source(value), value.__defaults__, inspect.getclosurevars(value).nonlocals
    if inspect.isclass(value) or inspect.ismodule(value):
        return [_source(value)]
    return _source(type(value)), getattr(value, "__dict__", None)


def _source(code: Any) -> str:
    """Our own code and a library's go by their names. The cache has a version for ours."""
    try:
        is_ours = getattr(code, "__module__", "").startswith("uniloader.")
        return (
            code.__name__ if is_ours or "site-packages" in inspect.getfile(code) else inspect.getsource(code)
        )
    except (OSError, TypeError):  # it has no file, as what is built in or typed at a prompt
        return str(code.__name__)


def _versions(dataset: Dataset) -> Iterator[str]:
    if DatasetTraits.of(dataset).fingerprint:
        yield fingerprint_of(dataset)
    yield _source(dataset.__class__)
    if isinstance(dataset, IndexedDataset):
        yield dataset.index.version
    elif isinstance(dataset, HuggingFaceDataset):
        yield str(dataset.version)
    elif isinstance(dataset, ListedRecords):  # its fingerprint, which states hold, leaves out some fields
        digest = xxhash.xxh3_128()
        for index in range(len(dataset)):
            activity.still_alive()
            digest.update(_content(dataset[index]).encode())
        yield digest.hexdigest()
    elif isinstance(dataset, Wrapper) and len(dataset):
        for part in dataset.parts if isinstance(dataset, Joined) else [dataset.locate(0)[0]]:
            yield from _versions(part)


def _file_sizes(record: Record) -> list[int]:
    """Of its media that are files on a disk. A store is spared the requests."""
    files = (location_of(media) or "" for media in each_image([media_of(record)]))
    return [os.path.getsize(file) for file in files if not remote_url(file) and os.path.isfile(file)]

"""What a dataset's lengths depend on, as text: a change in any of it must miss the cache."""

import functools
import inspect
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from uniloader.datasets.base import IndexedDataset, fingerprint_of, spread_indices
from uniloader.datasets.own.listed import ListedRecords, annotations_of
from uniloader.datasets.shards.huggingface import HuggingFaceDataset
from uniloader.io.images.media import each_image, location_of, media_of, remote_url
from uniloader.loader.lengths.measure import DRAWS, Measurer, MeasureRequest
from uniloader.loader.workers.request import Request, Skip
from uniloader.structures import Dataset, Record
from uniloader.structures.contracts import Joined, Wrapper
from uniloader.structures.traits import DatasetTraits

_RECORDS_READ, _RECORDS_MEASURED = 1024, 16
_DEPTH = 6


@dataclass(frozen=True)
class SurveyRequest(Request[tuple[str, int]]):
    """Asks a `Measurer` for a digest of its dataset, and for the number of draws that each record needs.

    A fingerprint does not cover the files of images, nor all of a user's dataset. So it also takes in some
    records, the sizes of their files, and the lengths of a few.
    """

    def run(self, handler: Measurer, skip: Skip) -> tuple[str, int]:
        dataset = handler.read.dataset.component
        # Shards are slow to read at random, and have stamps of their own.
        reach = min(len(dataset), _RECORDS_MEASURED) if handler.read.dataset.default_sampler else len(dataset)
        some = spread_indices(reach, _RECORDS_MEASURED)
        once = [length[:2] for length in MeasureRequest(self.name, 1, some).run(handler, skip)]
        often = MeasureRequest(self.name, DRAWS, some).run(handler, skip) if handler.may_draw else once
        digest = xxhash.xxh3_128(repr([*_versions(dataset), len(dataset), once]).encode())
        for index in spread_indices(reach, _RECORDS_READ):  # one by one, as they may hold pixels
            (item,) = handler.read.at([index], skip)
            digest.update(b"" if item.fault else annotations_of(item.record) + _files_of(item.record))
        return digest.hexdigest(), 1 if once == [length[:2] for length in often] else DRAWS


def described(value: Any, depth: int = _DEPTH) -> str:
    """Return a text that changes with a value's content and with the code of its class, in any process."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, functools.partial):
        return described([value.func, value.args, value.keywords], depth)
    if inspect.isroutine(value) or inspect.isclass(value):
        return _source(value)
    if not depth:
        return type(value).__name__
    if isinstance(value, Mapping):
        return json.dumps({str(name): described(own, depth - 1) for name, own in value.items()})
    if isinstance(value, Sequence):
        return ",".join(described(own, depth - 1) for own in value)
    return _source(type(value)) + described(getattr(value, "__dict__", None), depth - 1)


def _source(code: Any) -> str:
    """Our own code and a library's go by their names. The cache has a version for ours."""
    name = getattr(code, "__qualname__", "")
    try:
        is_installed = "site-packages" in inspect.getfile(code) or code.__module__.startswith("uniloader.")
        return name if is_installed else xxhash.xxh3_64_hexdigest(inspect.getsource(code).encode())
    except (OSError, TypeError):  # it has no file, as what is built in or typed at a prompt
        return name


def _versions(dataset: Dataset) -> Iterator[str]:
    if DatasetTraits.of(dataset).fingerprint:
        yield fingerprint_of(dataset)
    yield _source(dataset.__class__)
    if isinstance(dataset, IndexedDataset):
        yield dataset.index.version
    elif isinstance(dataset, HuggingFaceDataset | ListedRecords):
        yield str(dataset.version)
    elif isinstance(dataset, Wrapper) and len(dataset):
        for part in dataset.parts if isinstance(dataset, Joined) else [dataset.locate(0)[0]]:
            yield from _versions(part)


def _files_of(record: Record) -> bytes:
    """Where its media lie, and their sizes on a disk. A store is spared the requests."""
    files = [location_of(media) or "" for media in each_image([media_of(record)])]
    sizes = [os.path.getsize(file) for file in files if not remote_url(file) and os.path.isfile(file)]
    return repr([[file.partition("?")[0] for file in files], sizes]).encode()

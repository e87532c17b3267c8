"""A first look at a task's dataset: has it the task's fields, and is it the one that a state was saved on?

It is taken in a worker, where there is one. Reading in the parent would open a user's lazy file handles
before the fork, and a record that crashes would take the run down.
"""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from uniloader.datasets.base import guarded_fingerprint, key_of, spread_indices
from uniloader.io import storage
from uniloader.io.images.media import media_of
from uniloader.loader.pipeline.read import missing_fields
from uniloader.loader.workers.request import Request, Skip
from uniloader.structures import Dataset
from uniloader.structures.record import split_media
from uniloader.utils import activity, paths
from uniloader.utils.credentials import redact
from uniloader.utils.errors import ConfigError, DataError
from uniloader.utils.keyed import hash_key

_RECORDS = 8


@dataclass(frozen=True)
class FingerprintRequest(Request[dict[str, Any]]):
    """Asks for the fingerprint of a task's dataset, as JSON data, of a handler that has a `pipeline`.

    It raises if none of a few records can be read, has a field that the task requires, or names a real file.
    """

    def run(self, handler: Any, skip: Skip) -> dict[str, Any]:
        read = handler.pipeline.read
        dataset, task = read.dataset.component, read.task
        items = read.at(spread_indices(len(dataset), _RECORDS), skip)
        records = [item.record for item in items if item.fault is None]
        if not records and len(items) == _RECORDS:
            raise DataError(f"none of the first records tried can be read; {items[0].fault.error}")
        lacking = [field for field in task.requires if all(missing_fields(r, [field]) for r in records)]
        if records and lacking:
            hint = " (is its IMAGE_ROOT set?)" if "image" in lacking else ""
            raise ConfigError(
                f"{type(task.component).__name__} needs records with {' and '.join(lacking)}, which "
                f"{type(dataset).__name__} does not give{hint}. Choose another dataset, or another TYPE."
            )
        if task.uses_pixels:
            singles = (single for record in records for single in split_media(record) or [record])
            _require_some_file([media_of(single) for single in singles])
        if read.dataset.fingerprint:
            return {"length": len(dataset), "content": [_own_fingerprint(dataset, skip)]}
        keys = [None if item.fault else f"{hash_key(item.record.key):016x}" for item in items]
        return {"length": len(dataset), "content": keys}

    def __str__(self) -> str:
        return f"task {self.name}"


def _own_fingerprint(dataset: Dataset, skip: Skip) -> str:
    """A wrapper reads records that may have no index in the task's data, so these reads get negative ones."""
    numbers = itertools.count(activity.NO_SAMPLE - 1, -1)

    def read_key(part: Dataset, index: int) -> str:
        if (number := next(numbers)) in skip:
            return ""
        activity.turn_to(number, f"{index} of {type(part).__name__}")
        activity.enter("read")
        key = key_of(part, index) or ""
        activity.turn_to(activity.NO_SAMPLE)
        return key

    return guarded_fingerprint(dataset, read_key)


def _require_some_file(media: list[Any]) -> None:
    """A wrong root would otherwise show only at the task's first batch, or when evaluation begins."""
    files = [os.fspath(item) for item in media if isinstance(item, str | os.PathLike)]
    is_local = not any(map(paths.is_url, files))  # a store is spared a request from every rank
    if len(files) == len(media) > 1 and is_local and not any(map(storage.exists, files)):
        raise DataError(
            f"none of the {len(files)} images or videos looked for exists, such as {redact(files[0])}. "
            "Check the path, and the dataset's root folder."
        )


def same_data(saved: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Whether two fingerprints agree. A record that was unreadable in either says nothing."""
    if saved["length"] != current["length"] or len(saved["content"]) != len(current["content"]):
        return False
    return all(
        None in pair or pair[0] == pair[1] for pair in zip(saved["content"], current["content"], strict=True)
    )

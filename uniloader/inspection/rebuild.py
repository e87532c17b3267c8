"""One batch made in this process, by the code that training uses, with all that went into it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from uniloader.io.images.media import first_location
from uniloader.loader.build import build_device_stage, build_pipeline, build_stream
from uniloader.loader.pipeline.device import Buffers
from uniloader.loader.pipeline.fingerprint import FingerprintRequest
from uniloader.loader.pipeline.stage import Item, Media
from uniloader.loader.run_setup import TaskSetup
from uniloader.loader.sources.base import BatchRequest
from uniloader.loader.sources.tasks import TaskStream
from uniloader.loader.workers.request import Fault, Skip
from uniloader.structures import Batch, Record
from uniloader.utils.credentials import redact
from uniloader.utils.global_rng import preserved_globals
from uniloader.utils.keyed import hash_key


class Place(NamedTuple):
    """Where a sample is in its batch: its row and, if it shares that, its tokens there."""

    row: int
    span: slice | None = None


@dataclass
class Rebuilt:
    """A batch, its samples, and the faults of the records that they stand in for."""

    setup: TaskSetup
    batch: Batch
    items: Sequence[Item]
    faults: Sequence[Fault]
    substitutes: Sequence[bool]
    places: Sequence[Place]

    def provenance(self, number: int) -> dict[str, Any]:
        """Return where a sample came from and what the transforms chose for it, in builtins.

        The top level describes its first image or clip. Any others are listed under `more_media`.
        """
        item, (row, span) = self.items[number], self.places[number]
        first, *others = map(_media_provenance, item.media)
        return {
            "key": item.record.key,
            "index": item.index,
            "source": redact(str(item.record.source)) if item.record.source else None,
            **({"row": row, "span": [span.start, span.stop]} if span else {}),
            "is_substitute": self.substitutes[number],
            "text": item.sample.text,
            "random_key": item.key,
            **first,
            **({"more_media": others} if others else {}),
        }


def _places(rows: Sequence[Sequence[Item]], packs: bool) -> Iterator[Place]:
    for number, row in enumerate(rows):
        stop = 0
        for item in row:
            start, stop = stop, stop + (item.encoded["inputs"]["input_ids"].shape[1] if packs else 0)
            yield Place(number, slice(start, stop) if packs else None)


def _media_provenance(media: Media) -> dict[str, Any]:
    location, window = first_location(media.record), media.sample.window
    return {
        "media": location and redact(location),
        "window": window and [float(edge) for edge in window],
        "views": [view._asdict() for view in media.canvas.history],
        "frames": [int(n) for n in media.notes["frames"]] if "frames" in media.notes else None,
    }


class Rebuilder:
    """Makes the batches of one task on one rank, in this process."""

    def __init__(self, setup: TaskSetup) -> None:
        self.setup, self.pipeline = setup, build_pipeline(setup)
        self._device_stage = build_device_stage(setup, "cpu", Buffers())

    def training_batch(self, request: BatchRequest, skip: Skip) -> Rebuilt:
        """Make the requested batch, with substitutes for the records in `skip` and for those that fail."""
        with self._as_a_worker():
            rows, faults = self.stream.load(request, skip)
            items = [item for row in rows for item in row]
            planned = self.stream.schedule.rows(request.seed, request.number)
            due = {(visit.dataset_index, visit.key) for row in planned for visit in row}
            substitutes = [(item.index, item.key) not in due for item in items]
            batch = self._device_stage(self.pipeline.collate(rows))
        return Rebuilt(self.setup, batch, items, faults, substitutes, [*_places(rows, bool(self.setup.pack))])

    def first_records(self, count: int) -> Rebuilt:
        """Make a batch of those among the dataset's first `count` records that can be loaded."""
        indices = range(min(count, len(self.setup.dataset)))
        with self._as_a_worker():
            tried = self.pipeline.load([(i, hash_key(self.setup.name, i)) for i in indices], {})
            items = [item for item in tried if item.fault is None]
            batch = self._device_stage(self.pipeline.collate([[item] for item in items])) if items else {}
        faults, places = [item.fault for item in tried if item.fault], [*map(Place, range(len(items)))]
        return Rebuilt(self.setup, batch, items, faults, [False] * len(items), places)

    def records(self, indices: Sequence[int]) -> list[Record]:
        """Return those of the records at `indices` that can be read."""
        with self._as_a_worker():
            return [item.record for item in self.pipeline.read.at(indices, {}) if item.fault is None]

    def fingerprint(self, skip: Skip) -> dict[str, Any]:
        """Return the dataset's fingerprint, as a loader's state has it."""
        with self._as_a_worker():
            return FingerprintRequest(self.setup.name).run(self, skip)

    @cached_property
    def stream(self) -> TaskStream:
        """Of training. Workers may measure its lengths, so ask before a record is read: they would inherit
        the files that this process has opened."""
        with self._as_a_worker():
            return build_stream(self.setup)

    @contextmanager
    def _as_a_worker(self) -> Iterator[None]:
        with preserved_globals(), self.setup.run.storage.in_use():
            yield

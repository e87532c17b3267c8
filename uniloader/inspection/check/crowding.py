"""The records that have more images than a packed row takes. Packing has counted those of every record."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from uniloader.inspection.check.report import Finding
from uniloader.inspection.check.scan import Source
from uniloader.inspection.check.turns import place_of
from uniloader.loader.pipeline.read import Read
from uniloader.loader.run_setup import TaskSetup
from uniloader.loader.schedule.packing import Lengths
from uniloader.loader.workers.chunks import in_chunks
from uniloader.loader.workers.pool import WorkerPool
from uniloader.loader.workers.request import Request, Skip
from uniloader.structures.traits import DatasetTraits, TaskTraits


def crowded_records(setup: TaskSetup, source: Source, lengths: Lengths) -> Iterator[Finding]:
    """Yield a finding for each record of `source` that is over the `MAX_IMAGES` of a task that lists it."""
    if not (limit := setup.pack and setup.pack.max_images):
        return
    number = next(number for task, number in source.readers if task == setup.name)
    first = sum(len(part.dataset) for part in setup.parts[:number])
    counts = lengths.images[first : first + len(source.dataset)]
    if not (indices := np.flatnonzero(counts > limit).tolist()):
        return
    read = Read(setup.name, DatasetTraits.of(source.dataset), TaskTraits(None))
    with WorkerPool(setup.run.pool_options, {setup.name: read}) as pool:
        chunks = in_chunks(pool, partial(_PlacesRequest, setup.name), indices, f"{source.name}, images")
        places = {index: place for chunk in chunks for index, place in chunk.items()}
    for index, place in places.items():
        message = (
            f"it has {counts[index]} images or frames, and PACK.MAX_IMAGES is {limit}. Raise that, or take "
            "fewer frames."
        )
        yield source.finding("too_many_images", message, tasks=[setup.name], **place)


@dataclass(frozen=True)
class _PlacesRequest(Request[dict[int, dict[str, Any]]]):
    indices: Sequence[int]

    def run(self, handler: Read, skip: Skip) -> dict[int, dict[str, Any]]:
        return {i.index: place_of(i.record) for i in handler.at(self.indices, skip) if i.fault is None}

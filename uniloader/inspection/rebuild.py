"""One batch made in this process, by the code that training uses, with all that went into it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from uniloader.io.images.media import location_of
from uniloader.loader.assembly import assemble, build_stream
from uniloader.loader.pipeline.collate import Fault, Job
from uniloader.loader.pipeline.plan import media_of
from uniloader.loader.pipeline.stages import Loaded
from uniloader.loader.run_setup import TaskSetup
from uniloader.loader.schedule.rows import TaskStream
from uniloader.structures import Batch
from uniloader.utils.credentials import redact
from uniloader.utils.global_rng import preserved_globals
from uniloader.utils.keyed import hash_key


@dataclass
class Rebuilt:
    """A batch, its samples, and the faults of the records that they stand in for."""

    setup: TaskSetup
    batch: Batch
    loaded: Sequence[Loaded]
    faults: Sequence[Fault]
    substitutes: Sequence[bool]

    def provenance(self, row: int) -> dict[str, Any]:
        """Where a sample came from and what the transforms chose for it, in builtins."""
        one = self.loaded[row]
        sample, media = one.sample, media_of(one.sample.record)
        location = location_of(media[0] if isinstance(media, list | tuple) and media else media)
        return {
            "key": sample.record.key,
            "index": one.index,
            "source": redact(str(sample.record.source)) if sample.record.source else None,
            "media": location and redact(location),
            "is_substitute": self.substitutes[row],
            "text": sample.text,
            "random_key": one.key,
            "window": sample.window and [float(edge) for edge in sample.window],
            "views": [view._asdict() for view in one.canvas.history],
            "frames": [int(n) for n in sample.extra["frames"]] if "frames" in sample.extra else None,
        }


class Rebuilder:
    """Makes the batches of one task on one rank. It has no workers and no ledger, and writes nothing."""

    def __init__(self, setup: TaskSetup) -> None:
        self.setup = setup
        self.pipeline, self._finisher = assemble(setup, torch.device("cpu"))

    @cached_property
    def stream(self) -> TaskStream:
        return build_stream(self.setup, self.pipeline)

    def training_batch(self, job: Job, left_out: Mapping[int, Fault]) -> Rebuilt:
        """The job's batch, with substitutes for the records `left_out` and for those that fail."""
        with preserved_globals():
            loaded, faults = self.stream.load(job, left_out)
            due = self.stream.indices(job.seed, self.stream.positions(job.number))
            substitutes = [one.index != index for one, index in zip(loaded, due, strict=True)]
            return Rebuilt(self.setup, self._batch(loaded), loaded, faults, substitutes)

    def first_records(self, count: int) -> Rebuilt:
        """A batch of those among the dataset's first records that can be read."""
        indices = range(min(count, len(self.setup.dataset)))
        with preserved_globals():
            results = self.pipeline.load([(i, hash_key(self.setup.name, i)) for i in indices], {})
            loaded = [result for result in results if isinstance(result, Loaded)]
            faults = [result for result in results if isinstance(result, Fault)]
            batch = self._batch(loaded) if loaded else {}
        return Rebuilt(self.setup, batch, loaded, faults, [False] * len(loaded))

    def _batch(self, loaded: Sequence[Loaded]) -> Batch:
        parcel = self.pipeline.collate(loaded)
        if parcel.pictures:
            parcel.stacked = np.empty(parcel.stacked_shape, dtype=np.uint8)
            parcel.stack_into(parcel.stacked)
        return self._finisher(parcel)

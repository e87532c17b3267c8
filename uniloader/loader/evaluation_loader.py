"""One pass over a test set, in which each sample goes to exactly one rank."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import torch

from uniloader.config.components import located
from uniloader.loader.assembly import assemble
from uniloader.loader.pipeline.collate import SURVEY, Fault, Job, Parcel
from uniloader.loader.pipeline.fingerprint import survey
from uniloader.loader.pipeline.stages import Loaded, Pipeline
from uniloader.loader.run_setup import TaskSetup
from uniloader.loader.sources.base import refuse_late_process_group
from uniloader.loader.workers.pool import WorkerPool
from uniloader.structures import Batch
from uniloader.utils import activity
from uniloader.utils.errors import DataError
from uniloader.utils.keyed import hash_key

logger = logging.getLogger(__name__)


@dataclass
class _Shard:
    pipeline: Pipeline
    indices: range
    batch_size: int

    def produce(self, job: Job, blamed: Mapping[int, Fault]) -> Parcel:
        if job.number == SURVEY:
            return Parcel(survey(self.pipeline, blamed))
        results = self.load(self.indices[job.number * self.batch_size :][: self.batch_size], blamed)
        loaded = [result for result in results if isinstance(result, Loaded)]
        samples = loaded or [self._filler(blamed)]
        parcel = self.pipeline.collate(samples, [result for result in results if isinstance(result, Fault)])
        parcel.batch["indices"] = torch.tensor([sample.index for sample in samples])
        parcel.batch["is_padding"] = torch.full((len(samples),), not loaded)
        return parcel

    def load(self, indices: range, blamed: Mapping[int, Fault]) -> list[Loaded | Fault]:
        # No seed and no task name: scores stay comparable between runs.
        return self.pipeline.load([(index, hash_key("test", index)) for index in indices], blamed)

    def _filler(self, blamed: Mapping[int, Fault]) -> Loaded:
        for index in range(len(self.pipeline.dataset)):
            (result,) = self.load(range(index, index + 1), blamed)
            if isinstance(result, Loaded):
                return result
            error = result.error
        raise DataError(f"task {self.pipeline.name}: no test sample can be read; {error}")


class EvaluationLoader:
    """A rank's contiguous share of a test set.

    All ranks get equally many batches, so that collectives inside a model stay in step; where a share runs
    out, a batch holds one sample marked `is_padding`. `skipped` lists the last pass's unreadable samples.
    """

    def __init__(self, setup: TaskSetup, device: torch.device, assumed_alone: bool = False) -> None:
        self._assumed_alone = assumed_alone
        self.setup, self.task_name, self.dataset = setup, setup.name, setup.dataset
        self.skipped: list[Fault] = []
        pipeline, self._finish = assemble(setup, device)
        size, rank, self._ranks = len(self.dataset), setup.topology.rank, setup.topology.world_size
        batch_size = setup.cfg.TEST_BATCH_SIZE or -(-setup.batch_size // self._ranks)
        self._length = -(-size // (self._ranks * batch_size))
        share = range(-(-size * rank // self._ranks), -(-size * (rank + 1) // self._ranks))
        self._pool = WorkerPool(setup.root_cfg, {setup.name: _Shard(pipeline, share, batch_size)}, rank)
        with self, located(setup.data_place):
            self._pool.fetch(Job(setup.name, SURVEY))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        if self._assumed_alone:
            refuse_late_process_group()
        self.skipped = []
        with self:
            for number in range(len(self)):
                activity.begin_batch(self.task_name)
                upcoming = (Job(self.task_name, later) for later in range(number + 1, len(self)))
                parcel = self._pool.fetch(Job(self.task_name, number), upcoming)
                for fault in parcel.faults:
                    self._skip(fault)
                if self._ranks > 1 or not parcel.batch["is_padding"].all():
                    yield self._finish(parcel)

    def close(self) -> None:
        """End the workers, as the end of a pass does."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _skip(self, fault: Fault) -> None:
        where = f"task {self.task_name}, test set {self.setup.split}, {fault.error}"
        if not self.setup.root_cfg.TEST.SKIP_BAD_SAMPLES:
            raise DataError(f"{where} To score without such samples, set TEST.SKIP_BAD_SAMPLES true.")
        logger.warning("Skipped in %s", where)
        self.skipped.append(fault)

"""A task's endless sequence of training batches, as a function of (seed, task name, batch number)."""

from collections.abc import Mapping, Sequence

import numpy as np

from uniloader.loader.pipeline.collate import SURVEY, Fault, Job, Parcel
from uniloader.loader.pipeline.fingerprint import survey
from uniloader.loader.pipeline.stages import Loaded, Pipeline
from uniloader.structures import Sampler
from uniloader.utils import activity
from uniloader.utils.errors import ConfigError, DataError
from uniloader.utils.global_rng import seed_globals
from uniloader.utils.keyed import LazyOrder, hash_key, keyed_rng
from uniloader.utils.topology import Topology

_MAX_SUBSTITUTES = 100
_SUBSTITUTE_REACH = 64


class TaskStream:
    """Produces one rank's slice of any global batch."""

    def __init__(self, pipeline: Pipeline, sampler: Sampler, batch_size: int, topology: Topology) -> None:
        self.pipeline, self.sampler, self.batch_size, self.topology = pipeline, sampler, batch_size, topology
        self.batches_per_pass = len(sampler) // batch_size
        self._order: tuple[tuple[int, int], Sequence[int]] | None = None

    def produce(self, job: Job, blamed: Mapping[int, Fault]) -> Parcel:
        if job.number == SURVEY:
            return Parcel(survey(self.pipeline, blamed))
        return self.pipeline.collate(*self.load(job, blamed))

    def load(self, job: Job, blamed: Mapping[int, Fault]) -> tuple[list[Loaded], list[Fault]]:
        """The rank's samples, with a substitute for each of the faults."""
        positions = self.positions(job.number)
        keys = [hash_key(job.seed, job.task, position) for position in positions]
        results = self.pipeline.load(list(zip(self.indices(job.seed, positions), keys, strict=True)), blamed)
        loaded, faults = [], []
        for position, key, result in zip(positions, keys, results, strict=True):
            first_fault = result
            for attempt in range(_MAX_SUBSTITUTES):
                if isinstance(result, Loaded):
                    break
                faults.append(result)
                index = self._substitute(job.seed, position, hash_key(key, attempt), attempt)
                (result,) = self.pipeline.load([(index, key)], blamed)
            if isinstance(result, Fault):
                error = first_fault.error if isinstance(first_fault, Fault) else result.error
                raise DataError(
                    f"task {job.task}: {_MAX_SUBSTITUTES} samples in a row failed. First, {error}"
                )
            loaded.append(result)
        return loaded, faults

    def positions(self, number: int) -> range:
        """The places of this rank's slice of batch `number` in the task's whole sequence."""
        share = self.batch_size // self.topology.world_size
        first = number * self.batch_size + self.topology.rank * share
        return range(first, first + share)

    def indices(self, seed: int, positions: Sequence[int]) -> list[int]:
        """The dataset indices at places of one pass."""
        activity.turn_to(activity.NO_SAMPLE)
        activity.enter("sample")
        pass_length = self.batches_per_pass * self.batch_size
        order = self._order_of(seed, positions[0] // pass_length)
        return self._look_up(order, [position % pass_length for position in positions])

    def _substitute(self, seed: int, position: int, key: int, attempt: int) -> int:
        """The record in the same seat of another batch of the pass.

        That keeps it on its node, and a batch nearby is in shards that are open anyway. Should those fail
        too, any record of the pass will do.
        """
        pass_index, offset = divmod(position, self.batches_per_pass * self.batch_size)
        order = self._order_of(seed, pass_index)
        reach = min(self.batches_per_pass - 1, _SUBSTITUTE_REACH)
        if attempt >= min(reach, 3):
            return self._look_up(order, [key % len(order)])[0]
        other = (offset + (1 + key % reach) * self.batch_size) % (self.batches_per_pass * self.batch_size)
        return self._look_up(order, [other])[0]

    def _order_of(self, seed: int, pass_index: int) -> Sequence[int]:
        if self._order is None or self._order[0] != (seed, pass_index):
            key = hash_key(seed, self.pipeline.name, "pass", pass_index)
            seed_globals(key)
            if hasattr(self.sampler, "stream_key"):  # the seed may be a state's or rank 0's, not the config's
                self.sampler.stream_key = hash_key(seed, self.pipeline.name)
            order = self.sampler.order(pass_index, keyed_rng(key))
            if len(order) < self.batches_per_pass * self.batch_size:
                raise ConfigError(
                    f"task {self.pipeline.name}: {type(self.sampler).__name__} has the length "
                    f"{len(self.sampler)}, but its order() gave {len(order)} indices. Make them agree."
                )
            self._order = (seed, pass_index), order
        return self._order[1]

    @staticmethod
    def _look_up(order: Sequence[int], offsets: list[int]) -> list[int]:
        if isinstance(order, LazyOrder):
            return order.take(np.array(offsets, dtype=np.int64)).tolist()
        return [int(order[offset]) for offset in offsets]

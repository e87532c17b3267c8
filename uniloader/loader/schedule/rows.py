"""Which records are in a task's n-th batch, as a function of (seed, task name, n). Nothing is read here."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uniloader.loader.schedule.packing import refuse_records
from uniloader.loader.schedule.row_plan import RowPlan, Slot
from uniloader.samplers.lanes import Lanes
from uniloader.structures import Dataset, Sampler
from uniloader.structures.contracts import Joined, Wrapper
from uniloader.structures.traits import DatasetTraits, SamplerTraits
from uniloader.utils import activity
from uniloader.utils.errors import ConfigError
from uniloader.utils.global_rng import seed_globals
from uniloader.utils.keyed import LazyOrder, hash_key, keyed_rng
from uniloader.utils.topology import Topology

_SUBSTITUTE_REACH = 64
_NEAR_ATTEMPTS, _ATTEMPTS_IN_LANE = 3, 24


class Visit(NamedTuple):
    """A record's turn in the stream."""

    dataset_index: int
    key: int
    """Of the random numbers for this turn."""
    position: int
    """Of its row, in the task's whole sequence of rows."""
    slot: Slot | None = None
    """What a packed row keeps for it."""


class RowSchedule:
    """Cuts a sampler's passes into global batches of `batch_size` rows, and gives one rank its slice.

    The sampler orders records or, given a `plan`, its rows.
    """

    def __init__(
        self,
        task_name: str,
        sampler: Sampler,
        batch_size: int,
        topology: Topology,
        plan: RowPlan | None = None,
    ) -> None:
        self.task_name, self.batch_size, self.topology, self.plan = task_name, batch_size, topology, plan
        self.sampler = SamplerTraits.of(sampler)
        self._lanes = Lanes(self.sampler.lane_count or 1, batch_size)
        self.batches_per_pass = len(sampler) // batch_size
        self._pass_length = self.batches_per_pass * batch_size
        self._order: tuple[tuple[int, int], Sequence[int]] | None = None

    def rows(self, seed: int, number: int) -> list[list[Visit]]:
        """This rank's rows of the batch `number`."""
        share = self.batch_size // self.topology.world_size
        first = number * self.batch_size + self.topology.rank * share
        pass_index, offset = divmod(first, self._pass_length)
        return self._rows(seed, pass_index, range(offset, offset + share), first)

    def substitute(self, seed: int, position: int, attempt: int) -> Visit:
        """Choose a replacement for a row of bad samples: the first record at its position in a nearby batch.

        That keeps it on its node, and in shards that are open anyway. Should a few of those fail too, any
        row of the pass will do. With lanes it is any row of its lane, for as long as there is hope in that.
        """
        pass_index, offset = divmod(position, self._pass_length)
        key = hash_key(hash_key(seed, self.task_name, position), attempt)
        if self._lanes.count > 1 and attempt < _ATTEMPTS_IN_LANE:
            other = self._in_same_lane(offset, key, attempt < _NEAR_ATTEMPTS)
        elif attempt >= min(reach := min(self.batches_per_pass - 1, _SUBSTITUTE_REACH), _NEAR_ATTEMPTS):
            other = key % len(self._order_of(seed, pass_index))
        else:
            other = (offset + (1 + key % reach) * self.batch_size) % self._pass_length
        return self._rows(seed, pass_index, [other], position)[0][0]

    def drawn_records(self) -> Sequence[range] | None:
        """The only records that it draws, if the sampler leaves whole datasets of a list out."""
        spans, plan = self.sampler.drawn_spans, self.plan
        return spans if plan is None or spans is None else [plan.records_of(span) for span in spans]

    def announce_to(self, dataset: Dataset) -> None:
        """Tell the formats within `dataset` how many of their shards this rank reads at a time."""
        if make_room := DatasetTraits.of(dataset).make_room_for_shards:
            rank, ranks, lanes = self.topology.rank, self.topology.world_size, self._lanes.count
            own_lanes = -(-(rank + 1) * lanes // ranks) - rank * lanes // ranks
            make_room(self.task_name, own_lanes * self.sampler.shards_per_lane)
        elif isinstance(dataset, Wrapper) and len(dataset):
            for part in dataset.parts if isinstance(dataset, Joined) else [dataset.locate(0)[0]]:
                self.announce_to(part)

    def _in_same_lane(self, offset: int, key: int, is_near: bool) -> int:
        """An offset in a later batch. A lane has few rows in a window, so near is counted in its rows."""
        share, later = self._lanes.share, max(1, self.batches_per_pass - 1)
        reach = min(later, -(-_SUBSTITUTE_REACH // share)) if is_near else later
        batches, seat = divmod(key % (reach * share), share)
        return (offset - offset % share + seat + (1 + batches) * self.batch_size) % self._pass_length

    def _rows(self, seed: int, pass_index: int, offsets: Sequence[int], first: int) -> list[list[Visit]]:
        """The rows at these `offsets` in a pass, to take the positions from `first` on."""
        name, indices = self.task_name, self._look_up(seed, pass_index, offsets)
        placed = enumerate(indices, first)
        if self.plan is None:
            return [[Visit(index, hash_key(seed, name, position), position)] for position, index in placed]
        if max(indices) >= len(self.plan):
            refuse_records(f"the sampler of the task {name}")
        rounds = np.full(len(offsets), pass_index)
        if self.sampler.passes_of_rows:
            rounds = self.sampler.passes_of_rows(pass_index, np.array(offsets, dtype=np.int64))
        return [
            [
                Visit(slot.record, hash_key(seed, name, position, number), position, slot)
                for number, slot in enumerate(self.plan.row(row, hash_key(seed, name, "fill", own)))
            ]
            for (position, row), own in zip(placed, rounds.tolist(), strict=True)
        ]

    def _look_up(self, seed: int, pass_index: int, offsets: Sequence[int]) -> list[int]:
        activity.enter("sample", timed=False)  # ordering a whole pass may rightly take long
        order = self._order_of(seed, pass_index)
        if isinstance(order, LazyOrder):
            return order.take(np.array(offsets, dtype=np.int64)).tolist()
        return [int(order[offset]) for offset in offsets]

    def _order_of(self, seed: int, pass_index: int) -> Sequence[int]:
        if self._order is None or self._order[0] != (seed, pass_index):
            sampler = self.sampler.component
            key = hash_key(seed, self.task_name, "pass", pass_index)
            if not self.sampler.is_built_in:
                seed_globals(key)
            if self.sampler.stream_key is not ...:  # the seed may be a state's or rank 0's, not the config's
                sampler.stream_key = hash_key(seed, self.task_name)
            order = sampler.order(pass_index, keyed_rng(key))
            if len(order) < self._pass_length:
                raise ConfigError(
                    f"task {self.task_name}: {type(sampler).__name__} has the length {len(sampler)}, "
                    f"but its order() gave {len(order)} indices. Make them agree."
                )
            self._order = (seed, pass_index), order
        return self._order[1]

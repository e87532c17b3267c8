"""Weights among the datasets of one task."""

import functools
import itertools
import math

import numpy as np
from numpy.random import Generator

from uniloader.config import SAMPLERS
from uniloader.samplers.orders import ComputedOrder, Indices, Shards, by_value
from uniloader.structures import Dataset
from uniloader.structures.contracts import members_of
from uniloader.structures.traits import DatasetTraits
from uniloader.utils.apportion import Apportionment
from uniloader.utils.errors import ConfigError
from uniloader.utils.keyed import LazyOrder, Permutation, hash_key

_SHARD_WINDOW = 4


@SAMPLERS.register(built_in=True)
class MixtureSampler:
    """Fills each batch from the datasets that TRAIN lists, in exact shares, whatever their sizes.

    Each dataset makes its own passes, with a new shuffle for each. One that is read shard by shard stays so.

    Args:
        weights: One for each dataset, in the order of the list. 0 leaves a dataset out.
    """

    def __init__(self, dataset: Dataset, weights: list[float], batch_size: int, stream_key: int = 0) -> None:
        parts = members_of(dataset)
        if len(weights) != len(parts):
            raise ConfigError(
                f"WEIGHTS has {len(weights)} entries, but TRAIN lists {len(parts)} datasets. Give one each."
            )
        if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
            raise ConfigError(f"WEIGHTS is {weights}. Give none below 0, and at least one above.")
        used = [number for number, weight in enumerate(weights) if weight > 0]
        if empty := [number + 1 for number in used if not len(parts[number])]:
            raise ConfigError(f"dataset {empty[0]} of TRAIN has no records. Fix it, or give it the weight 0.")
        starts = [0, *itertools.accumulate(map(len, parts))]
        self.drawn_spans = [range(starts[number], starts[number + 1]) for number in used]
        self._shards = [
            Shards(parts[n]) if DatasetTraits.of(parts[n]).default_sampler else None for n in used
        ]
        self._shares = Apportionment([weights[number] for number in used])
        self._batch_size, self.stream_key = batch_size, stream_key

    def __len__(self) -> int:
        # Whole batches, since a dropped tail would leave gaps in the datasets' own passes.
        records = sum(map(len, self.drawn_spans))
        return records - records % self._batch_size or records

    def fingerprint(self) -> str:
        """Return the shares in words, so that a resume notices if they have changed."""
        shares = zip(self.drawn_spans, self._shares.shares, strict=True)
        return ", ".join(f"{share:.9g} from record {span.start}" for span, share in shares)

    def order(self, pass_index: int, rng: Generator) -> LazyOrder:
        shuffled = functools.lru_cache(2 * len(self.drawn_spans))(self._shuffled)

        def compute(positions: Indices) -> Indices:
            parts, passes, offsets = self._draws(pass_index, positions)
            indices = np.empty_like(positions)
            for part, places in by_value(parts):
                for own_pass, rows in by_value(passes[places]):
                    order = shuffled(part, own_pass)
                    indices[places[rows]] = self.drawn_spans[part].start + order.take(offsets[places[rows]])
            return indices

        return ComputedOrder(len(self), compute)

    def passes_of_rows(self, pass_index: int, positions: Indices) -> Indices:
        """Return which of its own passes the dataset at each position is in."""
        return self._draws(pass_index, positions)[1]

    def _draws(self, pass_index: int, positions: Indices) -> tuple[Indices, Indices, Indices]:
        """For each position its dataset, that one's own pass, and the offset in it."""
        parts, draws = np.empty((2, len(positions)), np.int64)
        for number, places in by_value(positions // self._batch_size):
            first = pass_index * len(self) + number * self._batch_size
            turns = self._shares.turns(first, first + self._batch_size)
            # Evenly spaced turns could fall in step with the ranks' slices, and tie a dataset to a rank.
            shuffle = Permutation(len(turns), hash_key(self.stream_key, first))
            parts[places], draws[places] = np.array(turns)[
                shuffle.take(positions[places] % self._batch_size)
            ].T
        return parts, *np.divmod(draws, np.array([len(span) for span in self.drawn_spans])[parts])

    def _shuffled(self, part: int, own_pass: int) -> LazyOrder:
        """The order of one dataset in one of its own passes."""
        span, shards = self.drawn_spans[part], self._shards[part]
        key = hash_key(self.stream_key, "part", span.start, own_pass)
        return Permutation(len(span), key) if shards is None else shards.shuffled(_SHARD_WINDOW, key)

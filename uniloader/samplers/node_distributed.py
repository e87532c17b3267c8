"""Each process of a node keeps to its own part of the annotations."""

import numpy as np
from numpy.random import Generator

from uniloader.config import SAMPLERS
from uniloader.samplers.orders import ComputedOrder, Indices, by_value
from uniloader.samplers.per_rank import PerRankSampler
from uniloader.structures import Dataset
from uniloader.utils.errors import ConfigError
from uniloader.utils.keyed import LazyOrder, Permutation, draw_key, hash_key
from uniloader.utils.topology import Topology


@SAMPLERS.register(built_in=True)
class NodeDistributedSampler(PerRankSampler):
    """Local rank l of P reads only the indices i with i mod P = l, in turn with its peers on other nodes.

    The order depends on the numbers of nodes and ranks, so a run repeats or resumes only with the same ones.
    """

    def __init__(self, dataset: Dataset, batch_size: int, topology: Topology) -> None:
        super().__init__(dataset, batch_size, topology)
        if topology.world_size % topology.local_size:
            raise ConfigError(
                f"NodeDistributedSampler needs equal nodes, but {topology.world_size} ranks do not fill "
                f"nodes of {topology.local_size}. Start as many on each, or use NodeSplitSampler."
            )

    def order(self, pass_index: int, rng: Generator) -> LazyOrder:
        key, local_size = draw_key(rng), self.topology.local_size

        def compute(positions: Indices) -> Indices:
            ranks, turns = self.seats(positions)
            shared_turns = turns * self.topology.num_nodes + ranks // local_size
            indices = np.empty_like(positions)
            for local_rank, places in by_value(ranks % local_size):
                owned = Permutation(
                    len(range(local_rank, self.records, local_size)), hash_key(key, local_rank)
                )
                indices[places] = local_rank + local_size * owned.take(shared_turns[places])
            return indices

        return ComputedOrder(len(self), compute)

"""Each node keeps to its own shards."""

import numpy as np
from numpy.random import Generator

from uniloader.config import SAMPLERS
from uniloader.samplers.orders import ComputedOrder, Indices, Shards, by_value
from uniloader.samplers.per_rank import PerRankSampler
from uniloader.structures import Dataset
from uniloader.utils.keyed import LazyOrder, Permutation, draw_key, hash_key
from uniloader.utils.topology import Topology


@SAMPLERS.register(built_in=True)
class NodeSplitSampler(PerRankSampler):
    """Gives each node one block of the shuffled shards for the whole run, so that its file cache stays warm.

    The first pass reads shard after shard; later ones reshuffle each node's block. Ranks get equal shares.
    The order depends on the numbers of nodes and ranks, so a run repeats or resumes only with the same ones.
    """

    def __init__(self, dataset: Dataset, batch_size: int, topology: Topology, stream_key: int = 0) -> None:
        super().__init__(dataset, batch_size, topology)
        self._shards = Shards(dataset)
        self.stream_key = stream_key

    def order(self, pass_index: int, rng: Generator) -> LazyOrder:
        key, local_size = draw_key(rng), self.topology.local_size
        by_shard = self._shards.shuffled(1, hash_key(self.stream_key, "node split"))
        per_rank = len(self) // self.topology.world_size

        def compute(positions: Indices) -> Indices:
            ranks, turns = self.seats(positions)
            in_block = ranks % local_size * per_rank + turns
            rows = np.empty_like(positions)
            for node, places in by_value(ranks // local_size):
                start, end = self._block_start(node), self._block_start(node + 1)
                offsets = in_block[places]
                if pass_index > 0:
                    offsets = Permutation(end - start, hash_key(key, node)).take(offsets)
                rows[places] = start + offsets
            return by_shard.take(rows)

        return ComputedOrder(len(self), compute)

    def _block_start(self, node: int) -> int:
        """Blocks are in proportion to the nodes' ranks, of which the last node may have fewer."""
        earlier_ranks = min(node * self.topology.local_size, self.topology.world_size)
        return -(-self.records * earlier_ranks // self.topology.world_size)

"""The limited, shard-shuffling and per-node samplers."""

import numpy as np
import pytest

from tests.samplers.sharded import Plain, Runs, Scattered
from uniloader import ConfigError
from uniloader.samplers.per_rank import NodeDistributedSampler, NodeSplitSampler
from uniloader.samplers.shuffle import LimitedSampler, ShardShuffleSampler
from uniloader.utils.keyed import keyed_rng
from uniloader.utils.topology import Topology

TWO_BY_TWO = Topology(0, 4, 2)
MAKERS = {
    "limited": lambda dataset: LimitedSampler(dataset, len(dataset) - 4),
    "shards": lambda dataset: ShardShuffleSampler(dataset, 2),
    "node split": lambda dataset: NodeSplitSampler(dataset, 4, TWO_BY_TWO),
    "node distributed": lambda dataset: NodeDistributedSampler(dataset, 4, TWO_BY_TWO),
}


def order(sampler, pass_index=0):
    return sampler.order(pass_index, keyed_rng("test", pass_index))


def by_rank(sampler, pass_index=0):
    ranks = sampler.topology.world_size
    batches = np.array(order(sampler, pass_index)[:]).reshape(-1, ranks, sampler.batch_size // ranks)
    return [batches[:, rank].ravel().tolist() for rank in range(ranks)]


# Saved loader states depend on these values.
KNOWN = {
    "limited": [[0, 9, 8, 6, 1, 10, 3, 5], [0, 3, 6, 1, 10, 8, 5, 9]],
    "shards": [[3, 7, 8, 4, 6, 5, 11, 1, 10, 9, 2, 0], [1, 2, 9, 0, 10, 11, 7, 4, 6, 8, 3, 5]],
    "node split": [[8, 3, 1, 10, 7, 5, 2, 11, 4, 6, 0, 9], [7, 8, 11, 9, 4, 5, 2, 1, 3, 6, 10, 0]],
    "node distributed": [[0, 11, 8, 3, 10, 9, 2, 7, 6, 5, 4, 1], [2, 9, 4, 3, 6, 7, 0, 11, 8, 1, 10, 5]],
}


@pytest.mark.parametrize("name", MAKERS)
def test_known_orders(name):
    sampler = MAKERS[name](Runs(3, 4, 2, 3))
    assert [order(sampler, 0)[:], order(sampler, 1)[:]] == KNOWN[name]


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("dataset", [Plain(23), Runs(5, 0, 9000, 1, 8), Scattered(*[7, 1, 4] * 7)])
def test_a_pass_repeats_nothing_and_is_the_same_in_any_pieces(name, dataset):
    sampler = MAKERS[name](dataset)
    whole = order(sampler, 1)[:]
    assert len(set(whole)) == len(whole) == len(sampler) >= len(dataset) - 4
    assert set(whole) <= set(range(len(dataset)))
    assert order(sampler, 1).take(np.array([16, 2, 9])).tolist() == [whole[16], whole[2], whole[9]]
    assert order(sampler, 1)[:0] == []


@pytest.mark.parametrize("name", MAKERS)
def test_orders_are_lazy(name):
    tail = order(MAKERS[name](Runs(*[10**9] * 1000)), 5)[-64:]
    assert len(set(tail)) == 64
    assert 0 <= min(tail) < max(tail) < 10**12


def test_the_limited_subset_is_fixed_for_a_task():
    sampler = LimitedSampler(Plain(100), 10, stream_key=1)
    assert order(sampler, 0)[:] != order(sampler, 1)[:]
    assert set(order(sampler, 0)) == set(order(sampler, 1)) != set(order(LimitedSampler(Plain(100), 10, 2)))
    assert [len(LimitedSampler(Plain(100), limit)) for limit in (-1, 0, 10, 500)] == [100, 100, 10, 100]


@pytest.mark.parametrize(
    ("dataset", "shard_of"),
    [
        (Runs(*[10] * 12), lambda index: index // 10),
        (Scattered(*list(range(12)) * 10), lambda index: index % 12),
    ],
)
def test_four_shards_are_mixed_at_a_time(dataset, shard_of):
    passes = [shard_of(np.array(order(ShardShuffleSampler(dataset), i)[:])).reshape(3, 40) for i in (0, 1)]
    assert all(len(set(window)) == 4 and len(set(window[:10])) > 1 for window in passes[0])
    assert set(passes[0][0]) != set(passes[1][0])


def test_nodes_keep_their_shards_and_first_read_them_in_turn():
    sampler = NodeSplitSampler(Runs(*[6] * 8), 8, TWO_BY_TWO)
    first, second = by_rank(sampler, 0), by_rank(sampler, 1)
    for indices in first:
        assert [len(set(run)) for run in np.reshape(indices, (2, 6)) // 6] == [1, 1]
    assert set(first[0] + first[1]) == set(second[0] + second[1])
    assert len({index // 6 for index in second[0] + second[1]}) == 4
    assert set(first[0]) != set(second[0])


@pytest.mark.parametrize(("ranks", "per_node"), [(1, 1), (3, 1), (3, 2), (6, 3)])
@pytest.mark.parametrize("size", [12, 17, 31])
def test_node_blocks_are_disjoint_and_cover_the_data_over_the_passes(ranks, per_node, size):
    seen = {}
    for pass_index in range(20):
        sampler = NodeSplitSampler(Plain(size), 6, Topology(pass_index % ranks, ranks, per_node))
        for rank, indices in enumerate(by_rank(sampler, pass_index)):
            assert all(seen.setdefault(index, rank // per_node) == rank // per_node for index in indices)
    assert set(seen) == set(range(size))


def test_a_local_rank_reads_only_its_own_residue():
    ranks = by_rank(NodeDistributedSampler(Plain(50), 12, Topology(0, 6, 3)))
    assert [{index % 3 for index in indices} for indices in ranks] == [{0}, {1}, {2}] * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ShardShuffleSampler(Plain(9), 0), "WINDOW"),
        (lambda: NodeSplitSampler(Plain(3), 4, TWO_BY_TWO), "batches of 4 from 3 records"),
        (lambda: NodeSplitSampler(Plain(9), 6, TWO_BY_TWO), "among 4 ranks"),
        (lambda: NodeDistributedSampler(Plain(9), 3, Topology(0, 3, 2)), "equal nodes"),
    ],
)
def test_impossible_settings_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()

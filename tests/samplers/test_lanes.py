"""Lanes: parts of the global batch that each have their own shards."""

from collections import Counter

import numpy as np
import pytest

from tests.loader.parts import Numbers, config, keys_of, run_and_save, stream, task
from tests.samplers.sharded import Plain, Runs, Scattered
from uniloader import DATASETS, BuildContext, ConfigError, DataError
from uniloader.config.tasks import Pack
from uniloader.datasets.wrappers.concat import ConcatDataset
from uniloader.loader.schedule.packing import Lengths, planned_rows
from uniloader.loader.schedule.rows import RowSchedule
from uniloader.samplers import LengthGroupSampler, MixtureSampler, ShardShuffleSampler
from uniloader.utils.keyed import keyed_rng
from uniloader.utils.topology import Topology


@DATASETS.register()
class NumbersInTens(Numbers):
    default_sampler = "ShardShuffleSampler"

    def shard_sizes(self):
        return np.diff([*range(0, self.size, 10), self.size])


def in_tens(folder, sampler, size=160, unreadable=(), **options):
    data = {"NAME": "NumbersInTens", "UNREADABLE": list(unreadable)}
    return config(folder, {"t": task(size, batch=8, data=data, SAMPLER=sampler)}, **options)


def by_lane(sampler, batch_size, pass_index=0):
    """The indices of a pass's whole batches, by lane, batch and seat."""
    order = sampler.order(pass_index, keyed_rng("test", pass_index))
    whole = np.array(order[: len(sampler) - len(sampler) % batch_size])
    return whole.reshape(-1, sampler.lane_count, batch_size // sampler.lane_count).swapaxes(0, 1)


def shards_by_lane(lanes, size):
    return [set(np.ravel(lane) // size) for lane in lanes]


def are_apart(sets):
    return sum(map(len, sets)) == len(set().union(*sets))


def test_known_orders():
    """Saved loader states depend on these values."""
    parts = ConcatDataset([Runs(3, 4, 2), Plain(4)])
    shards = by_lane(ShardShuffleSampler(Runs(3, 4, 2, 4), 2, 2, 4), 4)
    mixed = by_lane(MixtureSampler(parts, [2, 1], 4, lanes=2), 4, 1)
    assert shards.reshape(2, -1).tolist() == [[3, 7, 8, 4, 6, 5], [2, 9, 12, 11, 10, 1]]
    assert mixed.reshape(2, -1).tolist() == [[3, 11, 0, 9, 8, 1], [7, 5, 10, 3, 12, 6]]


@pytest.mark.parametrize("seed", range(40))
def test_each_record_comes_once_and_only_the_cuts_share_a_shard(seed):
    rng = np.random.default_rng(seed)
    sizes = (rng.pareto(0.8, rng.integers(1, 30)) * 5).clip(0, 5000).astype(int)
    count, share, window = rng.integers([2, 1, 1], [10, 5, 6]).tolist()
    sizes[0] += count * share
    ids = np.repeat(np.arange(len(sizes)), sizes)
    dataset = Scattered(*(ids := rng.permutation(ids))) if seed % 4 == 0 else Runs(*sizes)
    sampler = ShardShuffleSampler(dataset, window, count, count * share)
    assert sorted(sampler.order(0, keyed_rng(seed))[:]) == list(range(len(dataset)))
    lanes = [ids[lane.ravel()] for lane in by_lane(sampler, count * share)]
    assert sum(len(set(lane)) for lane in lanes) <= np.count_nonzero(sizes) + count - 1
    for lane in lanes:
        open_shards = np.zeros(len(lane), int)
        for shard in set(lane):
            first, *_ = turns = np.flatnonzero(lane == shard)
            open_shards[first : turns[-1] + 1] += 1
        assert open_shards.max() <= window == sampler.shards_per_lane


def test_a_lane_mixes_its_window_and_gets_other_shards_in_each_pass():
    sampler = ShardShuffleSampler(Runs(*[50] * 32), lanes=4, batch_size=80)
    first, second = (by_lane(sampler, 80, number) for number in range(2))
    assert are_apart(shards_by_lane(first, 50))
    assert {len(set(lane[0] // 50)) for lane in first} == {4}
    assert shards_by_lane(first, 50)[0] != shards_by_lane(second, 50)[0]
    alone = ShardShuffleSampler(Plain(40), lanes=4, batch_size=4)
    assert {by_lane(alone, 4, number)[0].min() for number in range(20)} == {0, 10, 20, 30}


def test_any_place_in_huge_data_is_found_at_once():
    sampler = ShardShuffleSampler(Runs(*[10**8] * 10_000), lanes=8, batch_size=256)
    lanes = shards_by_lane(np.reshape(sampler.order(3, keyed_rng(3))[-256:], (8, -1)), 10**8)
    assert are_apart(lanes) and max(map(len, lanes)) <= 4


@pytest.mark.parametrize(
    "sampler",
    [{"LANES": 4}, {"NAME": "MixtureSampler", "WEIGHTS": [1], "LANES": 4}],
    ids=["shards", "mixture"],
)
def test_the_stream_is_the_same_on_any_ranks_and_resumes(tmp_path, sampler):
    cfg = in_tens(tmp_path, sampler, 93, unreadable=[5, 61], ACCUM_STEPS=2, MAX_FAILURE_RATE=1)
    expected, state = stream(cfg, 16), run_and_save(cfg, 5)[1]
    assert stream(cfg, 16, 4) == expected
    assert stream(cfg, 11, 8, state) == expected[5:]


@pytest.mark.parametrize("named", [{}, {"NAME": "MixtureSampler", "WEIGHTS": [1]}], ids=["shards", "mixture"])
def test_a_resume_refuses_other_lanes(tmp_path, named):
    plain, one, two, four = (in_tens(tmp_path, named | {"LANES": n}) for n in (1, 1, 2, 4))
    plain.TASKS.t.SAMPLER = named or None
    assert run_and_save(plain, 3) == run_and_save(one, 3)
    for before, now in [(plain, two), (two, plain), (two, four)]:
        with pytest.raises(DataError, match=r"its sampler was .*lanes"):
            run_and_save(now, 1, run_and_save(before, 1)[1])


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ({"LANES": 6}, "SAMPLER.*batch of 8 cannot be cut into 6 equal LANES.*such as 12.*such as 2"),
        ({"NAME": "MixtureSampler", "WEIGHTS": [1], "LANES": 16}, "SAMPLER.*16 equal LANES"),
        ({"LANES": 0}, "SAMPLER.*LANES is 0"),
        ({"NAME": "NodeSplitSampler", "LANES": 2}, "LANES"),
    ],
)
def test_impossible_lanes_are_refused(tmp_path, sampler, message):
    with pytest.raises(ConfigError, match=message):
        stream(in_tens(tmp_path, sampler), 1)


def test_a_built_sampler_whose_lanes_do_not_fit_the_batch_is_refused():
    with pytest.raises(ConfigError, match="batch of 8 cannot be cut into 16 equal LANES"):
        RowSchedule("t", ShardShuffleSampler(Runs(20, 20), lanes=16, batch_size=16), 8, Topology(0, 1))


def test_substitutes_stay_in_their_lane(tmp_path):
    def lanes(unreadable):
        cfg = in_tens(tmp_path, {"LANES": 4}, unreadable=unreadable, MAX_FAILURE_RATE=1)
        return np.array(keys_of(stream(cfg, 20)), int).reshape(20, 4, 2).swapaxes(0, 1)

    sound, mended = lanes([]), lanes(range(0, 160, 2))
    assert (mended % 2).all() and shards_by_lane(mended, 10) == shards_by_lane(sound, 10)
    lost = sound[0].ravel().tolist()
    assert not set(lanes(lost).ravel()) & set(lost)  # only a lane with no sound record borrows


def test_a_first_substitute_comes_from_the_shards_that_are_open():
    sampler = ShardShuffleSampler(Runs(*[100] * 64), lanes=2, batch_size=64)
    schedule = RowSchedule("t", sampler, 64, Topology(1, 2))
    visits = [row[0] for number in range(4) for row in schedule.rows(0, number)]
    others = [schedule.substitute(0, visit.position, 0) for visit in visits]
    assert {v.dataset_index // 100 for v in others} == {v.dataset_index // 100 for v in visits}


def test_a_mixture_keeps_its_shares_and_each_dataset_its_own_passes():
    tar = Runs(*[10] * 16)
    tar.default_sampler = None
    sampler = MixtureSampler(ConcatDataset([tar, Plain(13), Runs(3)]), [10, 5, 1], 16, lanes=8)
    lanes = np.concatenate([by_lane(sampler, 16, number) for number in range(8)], axis=1)
    parts = np.searchsorted([160, 173], lanes, side="right")
    for part, share in enumerate([10, 5, 1]):
        counts = (parts == part).sum(2)
        assert abs(counts.cumsum(1) - np.arange(1, 89) * share / 8).max() < 1.5
        assert abs(counts.sum(0) - share).max() <= 2  # the lanes do not round alike
        assert np.ptp([*Counter(lanes[parts == part]).values()]) <= 2
    first_pass = [lane[own == 0][:20] for lane, own in zip(lanes, parts, strict=True)]
    assert sorted(np.ravel(first_pass)) == list(range(160))
    assert are_apart(shards_by_lane(first_pass, 10))


@pytest.mark.parametrize("weights", [None, [1]])
def test_lanes_are_sorted_by_length_each_by_itself(weights):
    lengths = np.random.default_rng(0).integers(1, 500, 3200).astype(np.int32)
    options = {"dataset": Runs(*[50] * 64), "batch_size": 16, "weights": weights}
    sampler, plain = (
        LengthGroupSampler(context=BuildContext({"lengths": lengths}), lanes=n, **options) for n in (4, 1)
    )
    lanes = by_lane(sampler, 16)
    assert sorted(lanes.ravel()) == list(range(3200)) and are_apart(shards_by_lane(lanes, 50))
    assert lengths[lanes].mean() / lengths[lanes].max((0, 2)).mean() > 0.85
    assert max(len(set(lane[:64].ravel() // 50)) for lane in lanes) <= sampler.shards_per_lane < 12
    assert sampler.fingerprint() != plain.fingerprint()


def test_packed_rows_keep_to_the_shards_of_their_lane():
    tokens = np.full(6400, 100, np.int32)
    plan, rows = planned_rows(Runs(*[100] * 64), Lengths(tokens, 0 * tokens, []), Pack(500), 8)
    sampler = ShardShuffleSampler(rows, lanes=4, batch_size=8)
    ranks = [RowSchedule("t", sampler, 8, Topology(rank, 4), plan) for rank in range(4)]
    lanes = [[v.dataset_index for n in range(160) for row in one.rows(0, n) for v in row] for one in ranks]
    assert sorted(np.ravel(lanes)) == list(range(6400)) and are_apart(shards_by_lane(lanes, 100))

"""The plan of rows, on lengths alone."""

import numpy as np
import pytest

from tests.samplers.sharded import Plain, Runs, Scattered
from uniloader.config.tasks import Pack
from uniloader.datasets.wrappers.concat import ConcatDataset
from uniloader.loader.schedule.packing import Lengths, planned_rows
from uniloader.samplers import MixtureSampler, ShardShuffleSampler


def planned(tokens, images=None, pack=(4096,), batch_size=1, dataset=None):
    images = np.ones(len(tokens)) if images is None else images
    lengths = Lengths(np.array(tokens, np.int32), np.array(images, np.int32), [])
    return planned_rows(dataset or Plain(len(tokens)), lengths, Pack(*pack), batch_size)


def filled(plan, key=0):
    return [[slot.record for slot in plan.row(number, key)] for number in range(len(plan))]


def skewed(count, seed=0):
    return np.random.default_rng(seed).lognormal(5.7, 0.7, count).astype(int).clip(1, 4096)


@pytest.mark.parametrize("seed", range(40))
def test_each_record_comes_once_in_whole_batches_and_no_row_overflows(seed):
    rng = np.random.default_rng(seed)
    count, limit, most = int(rng.integers(8, 300)), int(rng.choice([5, 64, 1000])), int(rng.integers(1, 9))
    tokens = rng.integers(1, rng.integers(1, limit) + 2, count)
    images, batch_size = rng.integers(0, most + 1, count), int(rng.integers(1, 9))
    plan, rows = planned(tokens, images, (limit, most), batch_size)
    assert len(rows) == len(plan) and (len(plan) % batch_size == 0 or len(plan) == count)
    for key in range(2):
        own = filled(plan, key)
        assert sorted(record for row in own for record in row) == list(range(count))
        assert all(row and tokens[row].sum() <= limit and images[row].sum() <= most for row in own)


def test_rows_are_full_and_have_other_companions_in_each_pass():
    plan, _ = planned(tokens := skewed(3000))
    assert plan.fill == tokens.sum() / (len(plan) * 4096) > 0.99
    first, second = (
        {(a, b) for row in filled(plan, key) for a in row for b in row if a < b} for key in (0, 1)
    )
    assert len(first & second) < 0.1 * len(first)


def test_a_few_records_of_distinct_lengths_still_change_rows():
    plan, _ = planned(range(100, 300, 5), pack=(1024,))
    assert len({frozenset(map(frozenset, filled(plan, key))) for key in range(5)}) == 5


def test_rows_that_are_added_for_a_whole_batch_are_not_padding():
    plan, _ = planned(tokens := skewed(1000), batch_size=32)
    widths = [tokens[row].sum() for row in filled(plan)]
    assert len(plan) == 96 and sum(widths) / (len(widths) * max(widths)) > 0.97


def test_a_limit_on_images_is_met_by_mixing_short_records_with_long_ones():
    tokens = [50] * 600 + [900] * 400
    assert (
        len(planned(tokens, pack=(4096, 12))[0]) <= 101
    )  # the long ones need 100; apart, all would need 150


def test_a_row_stays_in_one_dataset_and_one_run_of_shards():
    dataset = ConcatDataset([Plain(50), Runs(*[100] * 12), Scattered(*[0, 1] * 300)])
    plan, rows = planned([100] * len(dataset), pack=(500,), dataset=dataset)
    homes = np.array([-1] * 50 + [n // 200 for n in range(1200)] + [6, 7] * 300)
    assert [len(part) for part in rows.parts] == [10, 240, 120]
    assert rows.parts[1].shard_sizes().tolist() == [40] * 6 and rows.default_sampler == "ShardShuffleSampler"
    expected = [-1] * 10 + [n // 40 for n in range(240)] + [6] * 60 + [7] * 60
    assert [set(homes[row]) for row in filled(plan, 3)] == [{home} for home in expected]


@pytest.mark.parametrize("mixes", [False, True])
def test_only_one_run_of_small_shards_is_read_at_a_time(mixes):
    plan, rows = planned([80] * 6000, dataset=ConcatDataset([Runs(*[100] * 60), Plain(0)]))
    order = (MixtureSampler(rows, [1, 0], 1) if mixes else ShardShuffleSampler(rows)).order(
        0, np.random.default_rng(0)
    )
    shards = [{slot.record // 100 for slot in plan.row(number, 0)} for number in order[:]]
    assert max(len(set.union(*shards[start : start + 8])) for start in range(len(shards) - 7)) <= 15
    assert plan.fill > 0.95


def test_bad_records_are_spread_like_the_others():
    plan, _ = planned([100] * 900 + [0] * 50 + [100] * 50, [1] * 950 + [99] * 50, (1000, 16))
    assert len(plan) == 100 and max(sum(record >= 900 for record in row) for row in filled(plan)) <= 5


def test_the_plan_is_the_one_that_saved_states_hold():
    tokens = 20 + np.arange(500) ** 2 % 701
    plan, _ = planned(tokens, np.arange(500) % 3, (2048, 8), 4)
    assert (len(plan), plan.digest(), filled(plan, 7)[0]) == (
        96,
        "44e46cf53ad6ab1b",
        [321, 0, 77, 119, 19, 299],
    )

import numpy as np
import pytest

from tests.datasets.region_files import Scene, write_gqa
from uniloader.datasets.build import ConcatDataset
from uniloader.datasets.regions.gqa import GqaSceneGraphs
from uniloader.samplers.aspect_group import AspectGroupSampler
from uniloader.structures import Record
from uniloader.utils.errors import ConfigError
from uniloader.utils.keyed import keyed_rng

SIZES = {"w": (64, 128), "t": (256, 128), "s": (128, 128), "?": None}


def records(shapes):
    return [Record(key=f"r{i}", size=SIZES[shape]) for i, shape in enumerate(shapes)]


def order(dataset, batch_size, pass_index=0, **options):
    sampler = AspectGroupSampler(dataset, batch_size, **options)
    indices = list(sampler.order(pass_index, keyed_rng("test", pass_index)))
    assert len(indices) == len(sampler)
    return indices


def test_batches_follow_their_first_item_and_squares_count_as_tall():
    assert order(records("wtwwst"), 2, shuffle=False) == [0, 2, 1, 4]
    assert order(records("twwwwt"), 2, shuffle=False) == [0, 5, 1, 2, 3, 4]


def test_the_order_never_changes():
    assert order(records("wtwwstwwtww"), 2) == [10, 9, 3, 2, 1, 8, 5, 4, 6, 7]


def test_each_pass_has_pure_batches_and_drops_other_tails():
    shapes = np.random.default_rng(0).choice(list("wwts"), 203)
    wide = int((shapes == "w").sum())
    passes = [order(records(shapes), 8, pass_index) for pass_index in range(5)]
    for indices in passes:
        assert len(set(indices)) == len(indices) == wide // 8 * 8 + (203 - wide) // 8 * 8
        assert set((shapes[indices] == "w").reshape(-1, 8).sum(axis=1)) == {0, 8}
    assert set().union(*passes) == set(range(203))


def test_indexed_sizes_are_read_without_records_also_behind_wrappers(tmp_path, monkeypatch):
    shapes = "wtw" * 10
    indexed = GqaSceneGraphs(**write_gqa(tmp_path, [Scene(i, SIZES[s]) for i, s in enumerate(shapes)]))
    made, record = [], indexed.record
    monkeypatch.setattr(indexed, "record", lambda row: made.append(row) or record(row))
    wrapped = ConcatDataset([records("tt"), ConcatDataset([indexed, records("w")])])
    assert order(wrapped, 4) == order(records(f"tt{shapes}w"), 4)
    assert len(made) <= 3


def test_a_missing_size_is_named():
    with pytest.raises(ConfigError, match="record r2 .* has none.*ShuffleSampler"):
        AspectGroupSampler(records("ww?"), 2)


def test_groups_smaller_than_a_batch_are_reported(caplog):
    assert sorted(order(records("wwwt"), 3)) == [0, 1, 2]
    assert "never drawn" in caplog.text
    with pytest.raises(ConfigError, match="2 wide and 2 other.*BATCH_SIZE"):
        AspectGroupSampler(records("wwtt"), 3)

import pytest

from tests.loader.parts import AUGMENT, config, samples, task
from uniloader import ConfigError, DataError, build_test_loader


def scored(batches):
    return [s for b in batches for s, padding in zip(samples(b), b["is_padding"], strict=True) if not padding]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize(("size", "batch"), [(101, 8), (101, 100), (2, 8), (1, 1)])
def test_each_sample_is_scored_once_and_all_ranks_get_equally_many_batches(tmp_path, size, batch, ranks):
    tasks = {"a": task(size, batch=batch, transforms=AUGMENT)}
    cfg = config(tmp_path, tasks, seed=ranks, NUM_WORKERS=2 * (ranks == 3))
    loaders = [build_test_loader(cfg, "a", "val", rank, ranks) for rank in range(ranks)]
    shares = [list(loader) for loader in loaders]
    assert {len(share) for share in shares} == {len(loader) for loader in loaders} == {len(shares[0])}
    assert max(len(b["keys"]) for share in shares for b in share) <= -(-batch // ranks)
    alone = list(build_test_loader(config(tmp_path, tasks), "a", "val"))
    assert not any(b["is_padding"].any() for b in alone)
    assert [sample[:2] for sample in scored(alone)] == [(str(i), f"one {i}") for i in range(size)]
    assert [sample for share in shares for sample in scored(share)] == scored(alone)


def test_a_pass_that_was_broken_off_does_not_disturb_the_next(tmp_path):
    loader = build_test_loader(
        config(tmp_path, {"a": task(30, TEST_BATCH_SIZE=4)}, NUM_WORKERS=2), "a", "val"
    )
    whole, broken_off = list(loader), iter(loader)
    next(broken_off), next(broken_off)
    assert scored(loader) == scored(whole)
    assert [len(batch["keys"]) for batch in whole] == [4] * 7 + [2]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_bad_sample_stops_evaluation_unless_skipping_is_asked_for(tmp_path, ranks):
    bad = [0, 1, 2, 3, 4, 5, 9]
    cfg = config(tmp_path, {"a": task(18, data={"UNREADABLE": bad})})
    with pytest.raises(DataError, match="test set val, sample 0.*0.jpg.*SKIP_BAD_SAMPLES"):
        list(build_test_loader(cfg, "a", "val", 0, ranks))
    cfg.TEST.SKIP_BAD_SAMPLES = True
    loaders = [build_test_loader(cfg, "a", "val", rank, ranks) for rank in range(ranks)]
    shares = [list(loader) for loader in loaders]
    assert {len(share) for share in shares} == {2 if ranks == 1 else 3}
    assert [int(s[0]) for share in shares for s in scored(share)] == [i for i in range(18) if i not in bad]
    assert [int(fault.key) for loader in loaders for fault in loader.skipped] == bad


def test_unknown_names_get_a_suggestion(tmp_path):
    cfg = config(tmp_path, {"caption": task()})
    with pytest.raises(ConfigError, match="Did you mean caption"):
        build_test_loader(cfg, "captions", "val")
    with pytest.raises(ConfigError, match="Did you mean val"):
        build_test_loader(cfg, "caption", "vall")

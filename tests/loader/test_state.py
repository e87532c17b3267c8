import json
from pathlib import Path

import pytest

from tests.loader.parts import config, keys_of, run_and_save, stream, task
from uniloader import ConfigError, DataError, MetaLoader, build_train_loader

TASKS = {"a": task(20, 2), "b": task(13, 1)}
PARTS = [{"NAME": "Numbers", "SIZE": 5, "PREFIX": "x"}, {"NAME": "Numbers", "SIZE": 30, "PREFIX": "y"}]


def mixture(*weights):
    return task(TRAIN=PARTS, SAMPLER={"NAME": "MixtureSampler", "WEIGHTS": list(weights)})


def first_keys(cfg, count, state=None):
    return [f"{name}: {' '.join(s[0] for s in batch)}" for name, batch in stream(cfg, count, state=state)]


# Users' checkpoints depend on the values in the next three tests. A change that moves one is a bug.


def test_known_task_order():
    loader = MetaLoader({"a": ([0], 3), "b": ([0], 2), "c": ([0], 1)}, seed=7)
    assert "".join(next(loader)[0] for _ in range(70)) == (
        "baaaaacacbaaabcabccbaacbababaabaababbbbbaabcbbcacabaaaaaabbaaaccaabccb"
    )
    loader.seek(10_000_000)
    assert "".join(next(loader)[0] for _ in range(20)) == "cbbcbbabccaababbcaab"


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (task(9, batch=4), ["a: 3 8 0 7", "a: 1 5 6 4", "a: 2 3 4 5"]),
        (
            task(10**9, batch=2),
            ["a: 793618255 190412992", "a: 711335415 810880819", "a: 837380370 994743830"],
        ),
        (task(9, batch=4, SAMPLER="SequentialSampler"), ["a: 0 1 2 3", "a: 4 5 6 7", "a: 0 1 2 3"]),
        (
            task(40, batch=4, SAMPLER="SequentialSampler", data={"UNREADABLE": [1, 6, 8]}),
            ["a: 0 9 2 3", "a: 4 5 26 7", "a: 12 9 10 11"],
        ),
        (
            task(4, batch=4, SAMPLER="SequentialSampler", data={"UNREADABLE": [2]}),
            ["a: 0 1 3 3", "a: 0 1 0 3", "a: 0 1 1 3"],
        ),
        (mixture(1, 2), ["a: x0 y16 y4 y12 x2 y5", "a: x3 y17 x1 y19 y28 y26", "a: x4 y11 y20 y13 y8 x4"]),
    ],
    ids=["short", "long", "sequential", "substitutes", "substitutes in one batch", "mixture"],
)
def test_known_sample_order(tmp_path, entry, expected):
    assert first_keys(config(tmp_path, {"a": entry}, seed=7), 3) == expected


def test_a_state_of_version_1_keeps_loading(tmp_path):
    state = json.loads(Path(__file__).with_name("state_v1.json").read_text())
    cfg = config(tmp_path, {"a": task(20, 1), "b": task(13, 3)}, ACCUM_STEPS=2)
    assert first_keys(cfg, 5, state) == [
        "b: 6 12 10 11 8 3",
        "b: 3 10 12 4 2 1",
        "b: 7 11 8 9 0 5",
        "b: 10 3 7 9 6 0",
        "b: 8 2 5 11 12 1",
    ]


@pytest.mark.parametrize(
    "entry", [task(), mixture(1, 2), task(SAMPLER={"NAME": "LimitedSampler", "LIMIT": 12})]
)
def test_a_resume_keeps_the_seed_of_the_state(tmp_path, entry):
    cfg = config(tmp_path, {"a": entry}, seed=1)
    _, state = run_and_save(cfg, 3)
    assert stream(config(tmp_path, {"a": entry}, seed=2), 5, state=state) == stream(cfg, 8)[3:]


def test_tasks_keep_their_places_when_others_are_added_dropped_or_reweighted(tmp_path):
    sizes, state, batches = {"a": 20, "b": 13, "c": 30}, None, []
    for weights in ({"a": 2, "b": 1}, {"a": 1, "b": 4, "c": 1}, {"a": 1, "c": 3}, {"a": 0, "b": 1, "c": 1}):
        cfg = config(tmp_path, {name: task(sizes[name], weight) for name, weight in weights.items()})
        more, state = run_and_save(cfg, 70, state)
        for name in sizes:
            share = weights.get(name, 0) / sum(weights.values())
            assert len(keys_of(more, name)) == pytest.approx(70 * share, abs=7 if share else 0)
        batches += more
    for name, size in sizes.items():
        own = [batch for batch in batches if batch[0] == name]
        assert own == stream(config(tmp_path, {name: task(size)}), len(own))
    with build_train_loader(config(tmp_path, {name: task(size) for name, size in sizes.items()})) as loader:
        loader.load_state_dict(state)
        loader.seek(0)
        assert [next(loader)[1]["keys"] for _ in batches] == keys_of(batches)


def test_skipped_steps_leave_the_later_ones_as_they_were(tmp_path):
    cfg = config(tmp_path, TASKS, ACCUM_STEPS=2)
    expected, (_, state) = stream(cfg, 140), run_and_save(cfg, 10)
    skipping = config(tmp_path, TASKS, ACCUM_STEPS=2, NUM_WORKERS=1, SKIP_STEPS=[5, 6, 63, 64])
    assert stream(skipping, 122, state=state) == expected[14:126] + expected[130:]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (task(), task(25), "data has changed"),
        (task(), task(data={"PREFIX": "other"}), "data has changed"),
        (task(), task(batch=4), "batch size was 6 and is now 4"),
        (task(), task(SAMPLER="SequentialSampler"), "sampler was ShuffleSampler"),
        (mixture(1, 2), mixture(2, 1), "sampler was MixtureSampler"),
    ],
)
def test_a_change_of_order_stops_a_resume_unless_it_is_accepted(tmp_path, before, after, message):
    _, state = run_and_save(config(tmp_path, {"a": before}), 3)
    with pytest.raises(DataError, match=f"task a.*{message}.*ACCEPT_CHANGED_DATA"):
        run_and_save(config(tmp_path, {"a": after}), 1, state)
    assert run_and_save(config(tmp_path, {"a": after}, ACCEPT_CHANGED_DATA=True), 1, state)[1]["step"] == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"version": None}, "not a loader state"),
        ({"tasks": {"z": {}}}, "tasks z"),
    ],
)
def test_foreign_states_are_refused(tmp_path, change, message):
    _, state = run_and_save(config(tmp_path, TASKS), 1)
    with pytest.raises(ConfigError, match=message):
        run_and_save(config(tmp_path, TASKS), 1, state | change)

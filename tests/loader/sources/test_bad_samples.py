import gc
import itertools
import multiprocessing
import os
import re
import resource
import signal
import time
import weakref
from multiprocessing.connection import wait

import pytest

from tests.loader.parts import Numbers, config, keys_of, ledger, run_and_save, stream, take, task
from uniloader import DATASETS, TRANSFORMS, DataError, build_train_loader
from uniloader.utils.errors import ResourceError


@DATASETS.register()
class Raising(Numbers):
    def __init__(self, size: int, error: str):
        super().__init__(size)
        self.error = {"read": OSError, "network": ConnectionError, "bug": KeyError}[error]

    def __getitem__(self, index):
        if index == 5:
            raise self.error("it broke")
        return super().__getitem__(index)


@TRANSFORMS.register()
class LimitFileSize:
    def __call__(self, sample, rng):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        return sample


@DATASETS.register()
class CrashingAtFirst(Numbers):
    def __getitem__(self, index):
        if index == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


@TRANSFORMS.register()
class AlwaysHanging:
    def __call__(self, sample, rng):
        time.sleep(600)


@TRANSFORMS.register()
class CollectGarbage:
    def __call__(self, sample, rng):
        gc.collect()
        return sample


def mishap(key, kind, **more):
    return {"NAME": "Mishap", "KEY": key, "KIND": kind, **more}


def differences(batches, sound):
    """The keys of the `sound` stream in whose place the other has anything else."""
    pairs = (zip(one, other, strict=True) for (_, one), (_, other) in zip(batches, sound, strict=True))
    return {expected[0] for pair in pairs for found, expected in pair if found != expected}


def test_substitutes_fill_only_the_bad_seats_and_alike_everywhere(tmp_path):
    tasks = {"a": task(60, data={"UNREADABLE": [0, 31]})}
    batches, state = run_and_save(config(tmp_path, tasks), 20)
    sound, sound_state = run_and_save(config(tmp_path, {"a": task(60)}), 20)
    assert differences(batches, sound) == {"0", "31"} and state == sound_state
    assert stream(config(tmp_path, tasks, NUM_WORKERS=2), 20, 3) == batches
    entries = ledger(tmp_path)
    assert sorted(entry["key"] for entry in entries) == ["0", "31"]
    for entry in entries:
        assert entry["key"] in keys_of(sound)[entry["step"]] and f"{entry['key']}.jpg" in entry["error"]
        assert (entry["version"], entry["task"], entry["blamed"]) == (1, "a", False)


@pytest.mark.parametrize(
    ("every", "limit", "stops"), [(5, 0.05, True), (25, 0.05, False), (5, 0.3, False), (200, 0, True)]
)
def test_a_failure_rate_past_the_limit_stops_the_run(tmp_path, every, limit, stops):
    tasks = {"a": task(200, batch=20, data={"UNREADABLE": list(range(0, 200, every))})}
    cfg = config(tmp_path, tasks, MAX_FAILURE_RATE=limit)
    if stops:
        with pytest.raises(DataError, match="task a: .* samples failed.*bad_samples.jsonl.*MAX_FAILURE_RATE"):
            stream(cfg, 20)
    else:
        assert [len(keys) for keys in keys_of(stream(cfg, 20))] == [20] * 20


def test_data_of_which_nothing_can_be_read_stops_before_a_batch(tmp_path, monkeypatch):
    cfg = config(tmp_path, {"a": task(data={"UNREADABLE": list(range(24))})})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match=r"TASKS.a.TRAIN: none of the 8 .* missing/0.jpg"):
        stream(cfg, 0)
    (tmp_path / "missing").mkdir()
    (tmp_path / "missing/0.jpg").touch()
    with pytest.raises(DataError, match=r"in a row failed.*missing/\d+.jpg"):
        stream(cfg, 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_only_read_errors_are_tolerated(tmp_path, workers):
    def run(**options):
        return stream(config(tmp_path, {"a": task(**options)}, NUM_WORKERS=workers), 4)

    assert keys_of(run(data={"NAME": "Raising", "ERROR": "read"})) == keys_of(run(data={"UNREADABLE": [5]}))
    with pytest.raises(ResourceError, match="record 5.*cannot be reached"):
        run(data={"NAME": "Raising", "ERROR": "network"})
    with pytest.raises(RuntimeError, match="task a, record 5: KeyError"):
        run(data={"NAME": "Raising", "ERROR": "bug"})
    with pytest.raises(RuntimeError, match="task a, sample 7: ZeroDivisionError"):
        run(transforms=[mishap("7", "bug")])


def test_a_crash_and_a_hang_lose_just_those_samples_also_after_a_resume(tmp_path, caplog):
    tasks = {"a": task(60, transforms=[mishap("7", "crash"), mishap("40", "hang")])}
    cfg = config(tmp_path, tasks, NUM_WORKERS=2, SAMPLE_TIMEOUT=1.0)
    sound = stream(config(tmp_path, {"a": task(60)}), 30)
    batches, state = run_and_save(cfg, 10)
    step = next(step for step, keys in enumerate(keys_of(sound)) if "40" in keys)
    assert (
        f"Rank 0, task a, step {step}, sample 40: a worker hung for 1 s in the stage transform" in caplog.text
    )
    caplog.clear()
    batches += stream(cfg, 20, 2, state)
    assert differences(batches, sound) == {"7", "40"}
    assert sorted((entry["key"], entry["blamed"]) for entry in ledger(tmp_path)) == [
        ("40", True),
        ("7", True),
    ]
    assert "new worker" not in caplog.text


def test_a_crash_in_the_fingerprint_of_a_list_of_datasets_costs_one_sample(tmp_path):
    def tasks(second):
        return {
            "a": task(TRAIN=[{"NAME": "Numbers", "SIZE": 29}, {"NAME": second, "SIZE": 31, "PREFIX": "b"}])
        }

    cfg = config(tmp_path, tasks("CrashingAtFirst"), NUM_WORKERS=1)
    batches, state = run_and_save(cfg, 10)
    batches += stream(cfg, 10, 1, state)
    sound = stream(config(tmp_path / "sound", tasks("Numbers")), 20)
    pairs = zip(itertools.chain(*keys_of(batches)), itertools.chain(*keys_of(sound)), strict=True)
    assert {expected for found, expected in pairs if found != expected} == {"b0"}
    assert [(entry["index"], entry["blamed"]) for entry in ledger(tmp_path)] == [(29, True)]


def test_a_transform_that_always_hangs_stops_the_run_after_a_few_samples(tmp_path, caplog):
    cfg = config(tmp_path, {"a": task(transforms=["AlwaysHanging"])}, NUM_WORKERS=1, SAMPLE_TIMEOUT=0.15)
    with pytest.raises(DataError, match="task a, step 0, sample .* stage transform.*SAMPLE_TIMEOUT"):
        stream(cfg, 1)
    assert caplog.text.count("for the second time") == 6
    assert not (tmp_path / "bad_samples.jsonl").exists()


def test_a_forked_worker_leaves_its_parents_garbage_alone(tmp_path):
    garbage = Numbers()
    garbage.cycle = garbage
    weakref.finalize(garbage, (tmp_path / "freed").touch)
    gc.disable()
    try:
        del garbage
        stream(config(tmp_path, {"a": task(batch=1, transforms=["CollectGarbage"])}, NUM_WORKERS=1), 1)
        assert not (tmp_path / "freed").exists()
    finally:
        gc.enable()


def test_a_crash_while_the_model_computes_does_not_reach_the_model(tmp_path):
    def tasks(*transforms):
        return {"a": task(60, transforms=transforms, SAMPLER="SequentialSampler")}

    others = set(multiprocessing.active_children())
    with build_train_loader(config(tmp_path, tasks(mishap("20", "crash")), NUM_WORKERS=1)) as loader:
        (worker,) = set(multiprocessing.active_children()) - others
        batches = take(loader, 2)
        assert wait([worker.sentinel], 30)  # it dies on a batch that nobody has asked for yet
        batches += take(loader, 8)
    assert differences(batches, stream(config(tmp_path / "sound", tasks()), 10)) == {"20"}


def test_kills_from_outside_change_nothing_although_they_hit_one_sample_twice(tmp_path):
    flag = tmp_path / "out of memory"
    cfg = config(tmp_path, {"a": task(60, transforms=[mishap("7", "crash", FLAG=str(flag))])}, NUM_WORKERS=1)
    others, batches = set(multiprocessing.active_children()), []
    with build_train_loader(cfg) as loader:
        for _ in range(3):
            flag.touch()
            batches += take(loader, 30)
            assert not flag.exists()
        for number in (signal.SIGTERM, signal.SIGKILL):
            (worker,) = set(multiprocessing.active_children()) - others
            os.kill(worker.pid, number)
            batches += take(loader, 5)
    assert batches == stream(config(tmp_path, {"a": task(60)}), 100)
    assert not (tmp_path / "bad_samples.jsonl").exists()


def test_prefetching_keeps_to_one_budget_over_all_tasks(tmp_path):
    sides = {"small": 4, "medium": 200, "large": 380}  # batches of about 0, 0.24 and 0.87 MB
    tasks = {name: task(batch=2, data={"SIDE": side}) for name, side in sides.items()}
    tasks["large"]["WEIGHT"] = 0
    mixer = {"NAME": "ScheduleMixer", "STAGES": [{"STEP": 30, "WEIGHTS": {"large": 3}}]}
    used = []
    with build_train_loader(config(tmp_path, tasks, NUM_WORKERS=2, PREFETCH_MB=2, MIXER=mixer)) as loader:
        for _ in range(70):
            next(loader)
            used.append([os.fstat(slot.descriptor).st_size for slot in loader._source.pool._budget.slots])
    assert max(map(sum, used)) <= 2 * 2**20
    assert max(sum(map(bool, sizes)) for sizes in used[:30]) >= 6
    assert max(sum(size > 2**19 for size in sizes) for sizes in used) == 2


def test_too_little_shared_memory_is_reported_with_the_bytes_needed(tmp_path):
    def run(batch=6, workers=1):
        entry = task(batch=batch, transforms=["LimitFileSize"] * workers, data={"SIDE": 30})
        return stream(config(tmp_path, {"a": entry}, NUM_WORKERS=workers), 1)

    with pytest.raises(ResourceError, match=r"needs [\d,]+ bytes.*ulimit -f.*BATCH_SIZE.*WORKERS") as caught:
        run()
    assert int(re.search(r"needs ([\d,]+)", str(caught.value))[1].replace(",", "")) >= 6 * 3 * 30 * 30
    assert run(batch=1) and run(workers=0)

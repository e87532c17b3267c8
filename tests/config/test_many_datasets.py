"""The work of a start grows with the config, and not with its square. It is counted in calls."""

import json
import sys

import pytest

from tests.loader.parts import config, task
from uniloader import build_train_loader, get_cfg
from uniloader.loader.run_setup import RunSetup
from uniloader.loader.sources import bad_samples
from uniloader.utils.errors import ConfigError


def calls_to_build(count, layout):
    named = {f"set{number}": {"NAME": "Numbers"} for number in range(count)}
    tasks = {
        "one list": {"t": {"TYPE": "Caption", "TRAIN": list(named)}},
        "a task each": {f"task_{name}": {"TYPE": "Caption", "TRAIN": name} for name in named},
    }[layout]
    calls = []
    sys.setprofile(lambda *event: calls.append(None))
    try:
        (cfg := get_cfg()).merge_from_other_cfg({"DATASETS": named, "TASKS": tasks})
        run = RunSetup(cfg)
        assert sum(len(run.task(name).parts) for name in tasks) == count
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("layout", ["one list", "a task each"])
def test_ten_times_the_datasets_are_ten_times_the_work(layout):
    calls_to_build(1, layout)  # for the imports
    assert calls_to_build(100, layout) < 11 * calls_to_build(10, layout)


def test_an_item_of_a_named_list_is_blamed_at_its_line(tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        "DATASETS:\n  both:\n    - Numbers\n    - Nmbers\nTASKS: {t: {TYPE: Caption, TRAIN: both}}"
    )
    (cfg := get_cfg()).merge_from_file(file)
    with pytest.raises(ConfigError, match=r"c.yaml:4: DATASETS.both.1: there is no dataset Nmbers"):
        _ = RunSetup(cfg).task("t").dataset


def test_the_log_of_bad_samples_is_read_once_for_all_tasks(tmp_path, monkeypatch):
    entry = {"task": "a", "data": "0", "index": 1, "key": "1", "error": "no", "blamed": False}
    (tmp_path / "bad_samples.jsonl").write_text(json.dumps(entry))
    read_log, reads = bad_samples.read_log, []
    monkeypatch.setattr(bad_samples, "read_log", lambda path: reads.append(path) or read_log(path))
    build_train_loader(config(tmp_path, {name: task() for name in "abc"})).close()
    assert reads == [tmp_path / "bad_samples.jsonl"]

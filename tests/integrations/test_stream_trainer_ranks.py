import json
import os
import signal
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from tests.engine.loopback import loopback_store
from tests.engine.runs import ROOT, assert_same_weights, finish
from tests.examples.test_loops import torchrun_variables
from tests.integrations.stream_runs import PLAIN_SGD, cfg_for, second_task
from tests.integrations.test_stream_trainer import SAVING, keys_of, stream_of

pytestmark = pytest.mark.slow


@pytest.fixture
def cfg(tmp_path, tiny):
    loader = "{ACCUM_STEPS: 2, NUM_WORKERS: 1, SYNC: broadcast}"
    return cfg_for(
        tmp_path,
        tiny("bert"),
        "MaskedLM",
        *second_task(),
        "DATALOADER",
        loader,
        "TASKS.t.TEST_BATCH_SIZE",
        "2",
        "TASKS.t.TEST.val",
        "{NAME: Subset, DATASET: data, COUNT: 9}",
    )


@pytest.fixture
def run(tmp_path, cfg):
    (file := tmp_path / "config.yaml").write_text(cfg.dump())

    def run(name, ranks=2, status=0, **options):
        """Return the global batches that this start trained on, and rank 0's notes."""
        options = {
            "output_dir": str(tmp_path / name),
            "max_steps": 7,
            "logging_steps": 1,
            **SAVING,
            **options,
        }
        command = [sys.executable, "-m", "tests.integrations.stream_runs", file, json.dumps(options)]
        store = loopback_store(0)
        envs = [torchrun_variables(rank, ranks, store.port) for rank in range(ranks)] if ranks > 1 else [{}]
        pipes = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "start_new_session": True,
        }
        processes = [subprocess.Popen(command, cwd=ROOT, env=os.environ | env, **pipes) for env in envs]
        errors = [finish(process, status)[1] for process in processes]
        if status == 1:
            return errors
        notes = [json.loads((tmp_path / name / f"notes{rank}.json").read_text()) for rank in range(ranks)]
        steps = zip(*(rank["seen"] for rank in notes), strict=True)
        return [[slices[0][0], [key for _, keys in slices for key in keys]] for slices in steps], notes[0]

    return run


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_killed_and_resumed_on_two_ranks_it_sees_the_samples_of_an_unbroken_run(tmp_path, cfg, run):
    whole, notes = run("whole")
    assert whole == keys_of(stream_of(cfg, 14)) and {task for task, _ in whole} == {"t", "u"}
    assert run("killed", status=-signal.SIGKILL, survives=11, save_total_limit=1)[0] == whole[:11]
    resumed, later_notes = run("killed", save_total_limit=1)
    assert resumed == whole[8:] and later_notes["scores"] == notes["scores"]
    assert_same_weights(weights(tmp_path / "killed"), weights(tmp_path / "whole"))


def test_the_number_of_ranks_changes_no_update_and_may_change_at_a_resume(tmp_path, run):
    options = {"steady": True, **PLAIN_SGD, "learning_rate": 0.1}
    whole, notes = run("one", ranks=1, **options)
    run("changed", ranks=1, status=-signal.SIGKILL, survives=5, **options)
    resumed, later_notes = run("changed", **options)
    assert resumed == whole[4:] and later_notes["scores"] == pytest.approx(notes["scores"], abs=1e-5)
    assert_same_weights(weights(tmp_path / "changed"), weights(tmp_path / "one"), 1e-5)
    for alone, shared in zip(notes["log"][:7], later_notes["log"][:7], strict=True):
        timed = [name for name in alone if name.endswith("/tokens_per_second")]
        assert all(log.pop(name) > 0 for name in timed for log in (alone, shared))
        assert shared == pytest.approx(alone, abs=1e-4)


def test_ranks_that_form_no_group_are_told_so(run):
    assert all("give them use_cpu=True" in error for error in run("apart", status=1, use_cpu=False))


def test_a_rank_with_text_alone_keeps_in_step(run, cfg, tmp_path, tiny):
    def chat(key, **media):
        turns = [{"from": "human", "value": "a cat"}, {"from": "gpt", "value": "red " * key}]
        return {"id": key, "conversations": turns, **media}

    (tmp_path / "chats.json").write_text(json.dumps([chat(1), chat(2), chat(3, image="0.png"), chat(4)]))
    data = {"NAME": "Conversations", "ANNOTATIONS": "chats.json"}
    task = {"TYPE": {"NAME": "Chat", "LOSS_ON": "all"}, "SAMPLER": "SequentialSampler", "BATCH_SIZE": 4}
    cfg.TASKS, cfg.PROCESSOR.PATH = {"t": {**task, "TRAIN": data, "TEST": {"val": data}}}, tiny("qwen_vl")
    (tmp_path / "config.yaml").write_text(cfg.dump())
    options = {**PLAIN_SGD, "learning_rate": 0.1, "max_steps": 3, "ddp_find_unused_parameters": False}
    (_, one), (_, two) = (run(f"run{ranks}", ranks, **options) for ranks in (1, 2))
    assert_same_weights(weights(tmp_path / "run1"), weights(tmp_path / "run2"), 1e-5)
    assert two["scores"] == pytest.approx(one["scores"], rel=1e-4)

"""Two real ranks, of which the second has other seeds and other weights."""

import itertools
import json
import multiprocessing
import os
import random
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from tests.loader.parts import config, keys_of, saved, stream, take, task
from uniloader import ConfigError, MetaLoader, build_test_loader, build_train_loader
from uniloader.utils import comm


def cfg_of(rank, folder, **options):
    weights = [(3, 1), (1, 9)][rank]
    tasks = {name: task(weight=weight, batch=2) for name, weight in zip("ab", weights, strict=True)}
    return config(folder, tasks, seed=5 + rank, **options)


def outcome(loader):
    try:
        next(iter(loader))
    except ConfigError as error:
        return str(error)
    return "a batch"


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    random.seed(rank), torch.manual_seed(rank)
    cfg, seen = cfg_of(rank, folder, NUM_WORKERS=rank), {}
    unaware = [build_train_loader(cfg_of(0, folder)), build_test_loader(cfg_of(0, folder), "a", "val")]
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    launched = build_train_loader(cfg)
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    seen["unaware"] = [outcome(loader) for loader in unaware]

    broadcasts, broadcast = [], comm.broadcast
    comm.broadcast = lambda data: broadcasts.append(launched.step) or broadcast(data)
    batches = take(launched, 1000)
    comm.broadcast = broadcast
    seen.update(names=[name for name, _ in batches], keys=keys_of(batches), broadcasts=broadcasts)
    seen["state"] = saved(launched)
    with launched, build_train_loader(cfg) as resumed:
        resumed.load_state_dict(seen["state"])
        seen["resumed"] = keys_of(take(resumed, 70))
        resumed.seek(500)
        seen["sought"] = keys_of(take(resumed, 5))
    if rank == 1:  # were it to communicate, it would wait in vain
        seen["alone"] = keys_of(stream(cfg, 70))

    data = list(range(12))
    own = {name: DataLoader(data, 2, sampler=DistributedSampler(data)) for name in "ab"}
    loader = MetaLoader({"a": (own["a"], 3), "b": (own["b"], 1 + 8 * rank)}, 2, distributed=True, seed=rank)
    seen["own"] = [(name, batch.tolist()) for name, batch in itertools.islice(loader, 2048)]
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, context = tmp_path_factory.mktemp("ranks"), multiprocessing.get_context("spawn")
    processes = [context.Process(target=run_rank, args=(rank, folder)) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(280)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


def joined(ranks, name):
    return [first + second for first, second in zip(ranks[0][name], ranks[1][name], strict=True)]


def test_both_ranks_follow_rank_0_through_a_resume_and_a_seek(ranks, tmp_path):
    expected = stream(cfg_of(0, tmp_path), 1070)
    assert ranks[0]["names"] == ranks[1]["names"] == [name for name, _ in expected[:1000]]
    assert Counter(ranks[1]["names"][:960]) == {"a": 720, "b": 240}
    assert joined(ranks, "keys") + joined(ranks, "resumed") == keys_of(expected)
    assert joined(ranks, "sought") == keys_of(expected[500:505])
    assert ranks[0]["state"] == ranks[1]["state"]


def test_there_is_one_broadcast_per_block_whatever_the_workers(ranks):
    assert ranks[0]["broadcasts"] == ranks[1]["broadcasts"] == [0, *range(0, 1000, 64)]


def test_a_loader_for_one_rank_never_communicates(ranks, tmp_path):
    assert ranks[1]["alone"] == keys_of(stream(cfg_of(1, tmp_path), 70))


def test_loaders_that_could_not_know_of_the_group_refuse_to_run(ranks):
    assert all("before the process group" in message for rank in ranks for message in rank["unaware"])


def test_own_loaders_agree_on_the_task_and_share_every_pass(ranks):
    names = [[name for name, _ in rank["own"]] for rank in ranks]
    assert names[0] == names[1] and Counter(names[0]) == {"a": 1536, "b": 512}
    batches = [
        one + two for (name, one), (_, two) in zip(*(r["own"] for r in ranks), strict=True) if name == "a"
    ]
    passes = [tuple(itertools.chain(*batches[start : start + 3])) for start in range(0, 30, 3)]
    assert all(sorted(one) == list(range(12)) for one in passes) and len(set(passes)) == 10

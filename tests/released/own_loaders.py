"""Programs that bring their own torch loaders. Each function builds a stream anew."""

import json
import random

import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, DistributedSampler

from uniloader import MetaLoader
from uniloader.samplers import InfiniteConcatDistributedSampler, IterationBasedBatchSampler

BATCHES = 80


class Noisy:
    """It has no length, and draws from a global generator."""

    def __iter__(self):
        return ([100 * i + random.randrange(100)] for i in range(5))


class Stateful:
    def __init__(self):
        self.given = 0

    def __iter__(self):
        for _ in range(7 - self.given % 7):
            self.given += 1
            yield [self.given]

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def with_ratios():
    by_epoch = DistributedSampler(range(10), num_replicas=2, rank=1)
    loaders = {
        "shuffled": (DataLoader(range(11), batch_size=3, shuffle=True), 3),
        "by_epoch": (DataLoader(range(10), batch_size=2, sampler=by_epoch), 2),
        "list": [[1], [2], [3]],
    }
    return MetaLoader(loaders, seed=5)


def with_accumulation():
    return MetaLoader({"noisy": Noisy(), "stateful": (Stateful(), 2)}, 3, False, skip_steps=[2])


def with_released_samplers():
    data = ConcatDataset([range(10), range(100, 130)])
    endless = InfiniteConcatDistributedSampler(data, global_batch_size=4, ratios=[3, 1], seed=2)
    batches = BatchSampler(DistributedSampler(data, num_replicas=1, rank=0), 4, drop_last=True)
    counted = IterationBasedBatchSampler(batches, 100, start_iter=13)
    endless.set_epoch(6)
    loaders = {
        "endless": DataLoader(data, 4, sampler=endless),
        "counted": DataLoader(data, batch_sampler=counted),
    }
    return MetaLoader({name: [b for _, b in zip(range(25), x, strict=False)] for name, x in loaders.items()})


PROGRAMS = {build.__name__: build for build in (with_ratios, with_accumulation, with_released_samplers)}


def take(loader):
    pairs = (next(loader) for _ in range(BATCHES // 2))
    return [f"{task}: {torch.as_tensor(batch).tolist()}" for task, batch in pairs]


def delivered(name):
    with PROGRAMS[name]() as loader:
        first, state = take(loader), json.loads(json.dumps(loader.state_dict()))
        return {"first": first, "second": take(loader)}, state

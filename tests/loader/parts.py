"""A user's own components, and configs over them, for the tests of the loader."""

import ctypes
import faulthandler
import itertools
import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch

from uniloader import DATASETS, TASKS, TRANSFORMS, Record, build_train_loader, get_cfg


@DATASETS.register()
class Numbers:
    """Record i has the key i and an image of noise. Those in `unreadable` name a missing file."""

    def __init__(self, size: int = 24, unreadable: tuple[int, ...] = (), side: int = 12, prefix: str = ""):
        self.size, self.unreadable, self.side, self.prefix = size, set(unreadable), side, prefix

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        image = np.random.default_rng(index).integers(0, 256, (self.side, self.side, 3), dtype=np.uint8)
        return Record(
            key=f"{self.prefix}{index}",
            image=f"missing/{index}.jpg" if index in self.unreadable else image,
            captions=[f"{word} {index}" for word in ("one", "two", "three")],
        )


@TASKS.register()
class Echo:
    requires = ("image",)

    def encode(self, sample, rng):
        return {"text": sample.text, "draws": [rng.random(), *sample.extra.get("draws", ())]}

    def collate(self, items):
        return {name: [item[name] for item in items] for name in items[0]}


@TRANSFORMS.register()
class GlobalDraws:
    def __call__(self, sample, rng):
        sample.extra["draws"] = [random.random(), np.random.rand(), torch.rand(()).item()]
        return sample


@TRANSFORMS.register()
class Mishap:
    """At the sample `key`. With a `flag` file, only while that exists, which it then removes."""

    def __init__(self, key: str, kind: str, flag: str = ""):
        self.key, self.kind, self.flag = key, kind, flag

    def __call__(self, sample, rng):
        if sample.record.key != self.key or (self.flag and not os.path.exists(self.flag)):
            return sample
        if self.flag:
            os.remove(self.flag)
        if self.kind == "crash":
            faulthandler.disable()
            os.kill(os.getpid(), signal.SIGKILL)
        if self.kind == "hang":
            ctypes.PyDLL(None).sleep(600)  # in native code, and holding the interpreter's lock
        raise ZeroDivisionError("a bug")


AUGMENT = [{"NAME": "RandomResizedCrop", "SIZE": 8}, "RandomFlip", "GlobalDraws", "Normalize"]


def task(size=24, weight=1, batch=6, transforms=(), data=None, **more):
    dataset = {"NAME": "Numbers", "SIZE": size, **(data or {})}
    entry = {"TYPE": "Echo", "TRAIN": dataset, "TEST": {"val": dataset}, "WEIGHT": weight}
    return {**entry, "BATCH_SIZE": batch, "TRANSFORMS": list(transforms), **more}


def config(folder, tasks, seed=0, **loader_options):
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {
            "IMPORTS": [__name__],
            "SEED": seed,
            "OUTPUT_DIR": str(folder),
            "TASKS": tasks,
            "DATALOADER": {"NUM_WORKERS": 0, **loader_options},
        }
    )
    return cfg


def samples(batch):
    """Everything about each sample, in a form that compares with ==."""
    pixels = [image.numpy().tobytes() for image in batch["images"]]
    draws = map(tuple, batch["draws"])
    return list(zip(batch["keys"], batch["text"], draws, batch["group_ids"].tolist(), pixels, strict=True))


def take(loader, count):
    return [(name, samples(batch)) for name, batch in itertools.islice(loader, count)]


def stream(cfg, count, world_size=1, state=None):
    """The next `count` global batches, put together from the ranks' slices."""
    slices = []
    for rank in range(world_size):
        with build_train_loader(cfg, rank=rank, world_size=world_size) as loader:
            if state is not None:
                loader.load_state_dict(state)
            slices.append(take(loader, count))
    assert all([name for name, _ in one] == [name for name, _ in slices[0]] for one in slices)
    return [(step[0][0], [s for _, part in step for s in part]) for step in zip(*slices, strict=True)]


def keys_of(batches, name=None):
    return [[sample[0] for sample in batch] for task_name, batch in batches if name in (None, task_name)]


def saved(loader):
    """The state, as it comes back from a file."""
    return json.loads(json.dumps(loader.state_dict(), allow_nan=False))


def run_and_save(cfg, count, state=None):
    with build_train_loader(cfg) as loader:
        if state is not None:
            loader.load_state_dict(state)
        return take(loader, count), saved(loader)


def ledger(folder):
    return [json.loads(line) for line in Path(folder, "bad_samples.jsonl").read_text().splitlines()]

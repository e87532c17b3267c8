"""Conversations of many lengths, and ways to read packed rows."""

import itertools

import numpy as np

from tests.processing import chats
from tests.processing.chats import IMAGE, exchange, picture, record
from tests.tiny_models import WORDS
from uniloader import build_train_loader
from uniloader.loader.build import build_stream
from uniloader.loader.run_setup import RunSetup


def words(rng, most):
    return " ".join(rng.choice(WORDS, rng.integers(1, most + 1)))


def conversations(count, most_images=2, first=0):
    records = []
    for key in range(first, first + count):
        rng = np.random.default_rng(key)
        turns = [words(rng, 8) for _ in range(2 * rng.integers(1, 4))]
        images = [
            picture(key, rng.integers(28, 120, 2).tolist()) for _ in range(rng.integers(most_images + 1))
        ]
        records.append(record(exchange((*[IMAGE] * len(images), turns[0]), *turns[1:]), key, images=images))
    return records


def config(folder, path, records, kind="Chat", tokens=192, images=None, task=(), **more):
    task = {"PACK": {"MAX_TOKENS": tokens, "MAX_IMAGES": images}, "BATCH_SIZE": 2, "TEST": {}} | dict(task)
    return chats.config(folder, path, records, kind, task, **more)


def unpacked(cfg):
    cfg = cfg.clone()
    cfg.TASKS.t.update(PACK=None, SAMPLER="SequentialSampler", BATCH_SIZE=1)
    return cfg


def stream_of(cfg):
    return build_stream(RunSetup(cfg).task("t"))


def passes(cfg, count=1):
    """The batches of each pass."""
    with build_train_loader(cfg) as loader:
        steps = loader.steps_for_passes("t", 1)
        return [[next(loader)[1] for _ in range(steps)] for _ in range(count)]


def rows_of(*batches):
    """Each row, as {key: (ids, labels)}."""
    rows = []
    for batch in batches:
        inputs, samples = (
            batch["inputs"],
            zip(batch["rows"].tolist(), batch["keys"], batch["lengths"].tolist(), strict=True),
        )
        for row, members in itertools.groupby(samples, lambda sample: sample[0]):
            rows.append({})
            start = 0
            for _, key, length in members:
                own = (inputs[name][row, start : start + length].tolist() for name in ("input_ids", "labels"))
                rows[-1][key], start = tuple(own), start + length
    return rows


def keys_of(batches):
    return [key for batch in batches for key in batch["keys"]]

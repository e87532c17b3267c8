"""The global generators of `random`, NumPy and torch, which third-party and users' code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from uniloader.utils.keyed import hash_key


def seed_globals(key: int) -> None:
    """Seed the three CPU generators from a 64-bit key."""
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)  # torch.manual_seed visits every device: 40 times slower


def seed_all(*parts: int | str) -> None:
    """Seed the CPU generators and those of the GPUs from the hash of `parts`."""
    seed_globals(hash_key(*parts))
    torch.manual_seed(hash_key(*parts))


def global_rng_state(with_gpu: bool = False) -> dict[str, Any]:
    """Return the states of the CPU generators and, `with_gpu`, of this rank's GPU.

    They are tensors and builtins, which a safe `torch.load` accepts.
    """
    name, words, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(np.asarray(words, dtype=np.int64)), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if with_gpu and torch.cuda.is_available() else None,
    }


def set_global_rng_state(state: dict[str, Any]) -> None:
    """Restore what `global_rng_state` returned."""
    name, words, *rest = state["numpy"]
    random.setstate(state["python"])
    np.random.set_state((name, words.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


@contextmanager
def preserved_globals(with_gpu: bool = False) -> Iterator[None]:
    """Undo whatever the block does to the CPU generators and, `with_gpu`, to that of this rank's GPU."""
    state = global_rng_state(with_gpu)
    try:
        yield
    finally:
        set_global_rng_state(state)

"""The global generators of `random`, NumPy and torch, which third-party and users' code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_globals(key: int) -> None:
    """Seed the three CPU generators from a 64-bit key."""
    random.seed(key)
    np.random.seed(key % 2**32)
    torch.default_generator.manual_seed(key)  # torch.manual_seed visits every device: 40 times slower


def global_rng_state() -> dict[str, Any]:
    """The three CPU generators' states, as tensors and builtins, which a safe `torch.load` accepts."""
    name, words, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(np.asarray(words, dtype=np.int64)), *rest),
        "torch": torch.get_rng_state(),
    }


def set_global_rng_state(state: dict[str, Any]) -> None:
    """Restore what `global_rng_state` returned."""
    name, words, *rest = state["numpy"]
    random.setstate(state["python"])
    np.random.set_state((name, words.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"])


@contextmanager
def preserved_globals() -> Iterator[None]:
    """Undo whatever the block draws from, or does to, the CPU generators."""
    state = global_rng_state()
    try:
        yield
    finally:
        set_global_rng_state(state)

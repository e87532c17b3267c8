"""The generators that a model draws from, on the CPU and on this rank's GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from uniloader.utils.global_rng import global_rng_state, seed_globals, set_global_rng_state
from uniloader.utils.keyed import hash_key


def seed_all(*parts: int | str) -> None:
    seed_globals(hash_key(*parts))
    torch.manual_seed(hash_key(*parts))


def random_state() -> dict[str, Any]:
    return {**global_rng_state(), "cuda": torch.cuda.get_rng_state() if torch.cuda.is_available() else None}


def set_random_state(state: dict[str, Any]) -> None:
    set_global_rng_state(state)
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


@contextmanager
def preserved_random_state() -> Iterator[None]:
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)

"""The parts of a checkpoint that may differ between ranks."""

from typing import Any

from uniloader.engine.distributed.random_state import random_state, seed_all, set_random_state
from uniloader.loader import MetaLoader
from uniloader.utils import comm
from uniloader.utils.errors import ConfigError


class ModelRandomState:
    """Each rank's generators. On another number of ranks they are seeded afresh."""

    def __init__(self, seed: int, loader: MetaLoader) -> None:
        self._seed, self._loader = seed, loader

    def reseed(self) -> None:
        seed_all(self._seed, "rank", comm.get_rank(), self._loader.step)

    def state_dict(self) -> list[dict[str, Any]]:
        return comm.gather(random_state())

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> None:
        if len(ranks) == comm.get_world_size():
            set_random_state(ranks[comm.get_rank()])
        else:
            self.reseed()


class LoaderState:
    """The loader's state: one for all ranks, unless a user's own loaders keep one per rank."""

    def __init__(self, loader: MetaLoader) -> None:
        self._loader = loader

    def state_dict(self) -> Any:
        state = self._loader.state_dict()
        is_per_rank = any("loader" in task for task in state["tasks"].values())
        return comm.gather(state) if is_per_rank and comm.get_world_size() > 1 else state

    def load_state_dict(self, state: Any) -> None:
        if isinstance(state, list) and len(state) != comm.get_world_size():
            raise ConfigError(
                f"Your own loaders saved a state for each of {len(state)} ranks. Resume on as many."
            )
        self._loader.load_state_dict(state[comm.get_rank()] if isinstance(state, list) else state)

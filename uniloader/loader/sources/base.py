"""What stands behind a `MetaLoader`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from uniloader.loader.pipeline.collate import Job
from uniloader.structures import Dataset
from uniloader.utils import comm
from uniloader.utils.errors import ConfigError


class BatchSource(ABC):
    """Gives any task's n-th batch. It has no say in the choice of task."""

    tasks: Collection[str]
    datasets: Mapping[str, Dataset] = MappingProxyType({})

    @abstractmethod
    def batch(self, job: Job, upcoming: Iterable[Job]) -> Any:
        """The job's batch. `upcoming` are the jobs that will follow, unless there is a seek."""

    @abstractmethod
    def batches_per_pass(self, task: str) -> int | None:
        """None where it is not known."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """An entry for each task."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Check, and take on, the entries of the tasks that are in both."""

    @abstractmethod
    def close(self) -> None: ...


def refuse_late_process_group() -> None:
    """For a loader that took itself for the only rank, since nothing said otherwise when it was built."""
    if comm.get_world_size() > 1:
        raise ConfigError(
            "This loader was built before the process group existed, so every rank would get the same "
            "samples. Build it after init_process_group, or pass rank and world_size."
        )

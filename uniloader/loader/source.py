"""What stands behind a `MetaLoader`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from uniloader.loader.parcel import Job
from uniloader.structures import Dataset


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

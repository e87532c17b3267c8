"""What a `MetaLoader` asks for, and the interface of what answers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from uniloader.loader.pipeline.collate import HostBatch
from uniloader.loader.pipeline.fingerprint import same_data
from uniloader.loader.pipeline.pipeline import Pipeline
from uniloader.loader.pipeline.stage import Item
from uniloader.loader.sources.sharing import load_for_another_worker
from uniloader.loader.workers.request import Part, Request, Skip
from uniloader.structures import Dataset
from uniloader.utils import comm
from uniloader.utils.errors import ConfigError, DataError


@dataclass(frozen=True)
class BatchRequest(Request[HostBatch]):
    """Asks for this rank's part of the batch `number` of the task `name`. `step` is for messages and logs."""

    number: int
    seed: int = 0
    step: int | None = None

    def run(self, handler: "BatchMaker", skip: Skip) -> HostBatch:
        return handler.batch(self, skip)

    def most_parts(self, handler: "BatchMaker") -> int:
        return handler.samples_per_batch()

    def run_part(self, handler: "BatchMaker", skip: Skip, part: Part) -> list[Item]:
        return load_for_another_worker(handler.pipeline, part.of(handler.visits(self)), skip)

    def join(self, handler: "BatchMaker", skip: Skip, parts: list[list[Item]]) -> HostBatch:
        return handler.batch(self, skip, [item for part in parts for item in part])

    def alone(self, index: int, visit: int) -> Request[None]:
        return _SampleRequest(self.name, index, visit)

    def __str__(self) -> str:
        return f"task {self.name}" + ("" if self.step is None else f", step {self.step}")


class BatchMaker(Protocol):
    """The handler of a `BatchRequest`."""

    pipeline: Pipeline

    def samples_per_batch(self) -> int:
        """About how many records a batch has on this rank."""

    def visits(self, request: BatchRequest) -> list[tuple[int, int]]:
        """What `Pipeline.load` takes for the batch's records, before any is replaced."""

    def batch(self, request: BatchRequest, skip: Skip, loaded: list[Item] | None = None) -> HostBatch:
        """The requested batch. Its visits may have been `loaded` already."""


@dataclass(frozen=True)
class _SampleRequest(Request[None]):
    index: int
    visit: int

    def run(self, handler: Any, skip: Skip) -> None:
        handler.pipeline.load([(self.index, self.visit)], skip)


class BatchSource(ABC):
    """Gives any task's n-th batch. It has no say in the choice of task."""

    tasks: Collection[str]
    datasets: Mapping[str, Dataset]

    @abstractmethod
    def batch(self, request: BatchRequest, upcoming: Iterable[BatchRequest]) -> Any:
        """Return the requested batch. The `upcoming` requests will follow, unless there is a seek."""

    @abstractmethod
    def batches_per_pass(self, task: str) -> int | None:
        """Return the length of a pass over the task's data, or None where it is not known."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return an entry for each task."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Check, and take on, the entries of the tasks that are in both."""

    def shared_data(self) -> dict[str, Any]:
        """Return what tells apart the data of the tasks, where ranks may differ in it by mistake."""
        return {}

    def require_shared_data(self, of_rank_0: Mapping[str, Any]) -> None:
        """Raise if this rank's `shared_data` is not that of rank 0."""
        for task, own in self.shared_data().items():
            if task in of_rank_0 and not same_data(of_rank_0[task], own):
                raise DataError(
                    f"task {task}: rank {comm.get_rank()} has other records than rank 0, or another order, "
                    "so samples would be repeated and missed. Make the data alike in every process: sort "
                    "what comes from a set or os.listdir, and give random_split a seeded generator."
                )
            if own.get("lengths") != of_rank_0.get(task, own).get("lengths"):
                raise DataError(
                    f"task {task}: rank {comm.get_rank()} has measured other lengths than rank 0, so samples "
                    "would be repeated and missed. See that all machines can read the same files, and run "
                    "`uniloader index --rebuild` on each."
                )

    @abstractmethod
    def close(self) -> None:
        """End any workers."""


def refuse_late_process_group() -> None:
    """Raise if there are several ranks now. For a loader that assumed it was alone when it was built."""
    if comm.get_world_size() > 1:
        raise ConfigError(
            "This loader was built before the process group existed, so every rank would get the same "
            "samples. Build it after init_process_group, or pass rank and world_size."
        )

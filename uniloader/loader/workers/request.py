"""What can be asked of a worker, and how a record that failed is described."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Fault(NamedTuple):
    """A record that could not be loaded. `blamed` says that it crashed or hung its worker."""

    dataset_index: int
    key: str | None
    error: str
    blamed: bool = False


Skip = Mapping[int, Fault]
"""The records that must not be touched, by their index."""


class WorkerError(RuntimeError):
    """A bug in code that ran in a worker. The message says what it was working on."""


class Unshareable(Exception):
    """A request's parts might not give the same result as one worker does. The message says why."""


class Spoiled(Unshareable):
    """A part has left traces in its handler, which no later request must meet. Its worker is replaced."""


class Part(NamedTuple):
    """One worker's share of a request."""

    number: int
    parts: int

    def of(self, whole: Sequence[T]) -> Sequence[T]:
        """Its run of `whole`, which is cut evenly."""
        return whole[len(whole) * self.number // self.parts : len(whole) * (self.number + 1) // self.parts]


@dataclass(frozen=True)
class Request(Generic[T]):
    """A piece of work with a result of type `T`. A subclass adds its arguments as fields, and gives `run`.

    `name` chooses one of the pool's handlers, the large objects that a worker gets once, when it starts.
    """

    name: str

    def run(self, handler: Any, skip: Skip) -> T:
        """Do the work, without touching the records in `skip`, and return its result."""
        raise NotImplementedError

    def most_parts(self, handler: Any) -> int:
        """How many workers can share the work. Above 1, it also needs `run_part` and `join`."""
        return 1

    def run_part(self, handler: Any, skip: Skip, part: Part) -> Any:
        """Do a part of the work, and return plain data for `join`."""
        raise NotImplementedError

    def join(self, handler: Any, skip: Skip, parts: list[Any]) -> T:
        """Return just what `run` would, from the results of all parts in their order."""
        raise NotImplementedError

    def alone(self, index: int, visit: int) -> "Request[Any] | None":
        """The request to do this one's work on a single record and nothing else, if there is one."""
        return None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Call(Request[T]):
    """Asks for `handler(skip)`."""

    def run(self, handler: Callable[[Skip], T], skip: Skip) -> T:
        return handler(skip)

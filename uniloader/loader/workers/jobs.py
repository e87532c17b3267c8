"""A request on its way through the pool, and what it is expected to cost."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from uniloader.loader.workers.losses import Losses
from uniloader.loader.workers.request import Request
from uniloader.loader.workers.shared_memory import Contents
from uniloader.loader.workers.worker import Answer

_SIZES_REMEMBERED = 32


@dataclass
class Cost:
    """What the requests of one class and handler have taken of late. Until one has, `size` is 0."""

    size: int = 0
    """The bytes to reserve."""
    seconds: float = 1.0
    """Of all the workers that share one."""
    refusals: int = 0
    """How many in a row could not be shared."""
    _sizes: deque[int] = field(default_factory=lambda: deque(maxlen=_SIZES_REMEMBERED))

    def note(self, size: int, seconds: float) -> None:
        """Learn from one more."""
        self.seconds = (self.seconds + seconds) / 2 if self.size else seconds
        self._sizes.append(size)
        # Not the largest alone: after one outlier, few would fit the budget for a long time.
        self.size = min(max(self._sizes), 2 * sum(self._sizes) // len(self._sizes))


@dataclass(eq=False, slots=True)
class Job:
    """A request that has been asked for, or is upcoming. It is started once it has a `slot`."""

    request: Request[Any]
    cost: Cost
    """Of its kind or, once it has been made for nothing, its own."""
    slot: int | None = None
    parts: int = 1
    answers: dict[int, Answer] = field(default_factory=dict)
    """By the number of the part."""
    losses: Losses | None = None
    """From the first worker on that it has cost."""
    outcome: Contents | Exception | None = None

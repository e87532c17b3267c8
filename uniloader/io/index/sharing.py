"""Getting a list of jobs done together with whoever else is at it, with no collective."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from uniloader.io.index.builders import Builders, builder_options
from uniloader.io.index.claims import Claims
from uniloader.utils.logs import get_logger
from uniloader.utils.progress import progress_bar, shows_bars

logger = get_logger(__name__)

_POLL_SECONDS, _BAR_SECONDS = 0.05, 0.25
_FIRST_LINE_SECONDS, _LINE_SECONDS = 2.0, 30.0


class Job(NamedTuple):
    """A run of shards. Its `name` is a hash, which is the same on all ranks."""

    name: bytes
    shards: Sequence[int]


class Ledger(Protocol):
    """What has been done, by anyone."""

    def lacking(self, job: Job, look_again: bool = False) -> Sequence[int]:
        """Those of its shards that are still wanted, as far as is known or else as others have left them."""

    def enter(self, result: Any) -> Job:
        """Keep a result of the builders, and return its job."""

    def count_done(self) -> int:
        """How many of all shards are known to be done."""


def share(
    jobs: Sequence[Job], ledger: Ledger, builders: Builders, claims: Path, title: str, total: int
) -> None:
    """Return once no job lacks anything. It waits only for those that a living process is at."""
    rank = builder_options().rank
    # Where claims do not reach other nodes, ranks that take different ways still spare each other the work.
    waiting, running = deque(random.SystemRandom().sample(jobs, len(jobs)) if rank else jobs), 0
    with Claims(claims) as claimed, _progress(title, total, ledger.count_done, shown=rank == 0) as show:
        while waiting or running:
            for _ in range(len(waiting)):
                if running == builders.capacity:
                    break
                if not ledger.lacking(job := waiting.popleft()):
                    continue
                if not claimed.take(job.name):
                    waiting.append(job)
                elif shards := ledger.lacking(job, look_again=True):
                    builders.start(job._replace(shards=shards))
                    running += 1
                else:
                    claimed.release(job.name)
            for result in builders.results(_POLL_SECONDS) if waiting or running else ():
                claimed.release(ledger.enter(result).name)
                running -= 1
            show()


@contextmanager
def _progress(title: str, total: int, count: Callable[[], int], shown: bool) -> Iterator[Callable[[], None]]:
    """Give the block a function to call often. It moves a bar on a terminal, or else logs at times."""
    has_bar, started = shown and shows_bars(), time.monotonic()
    due, drawn = started + (0 if has_bar else _FIRST_LINE_SECONDS), 0
    if shown and (kept := count()):
        logger.info(f"{title}: the cache has {kept:,} of {total:,} shards already.")

    def show() -> None:
        nonlocal due, drawn
        if not shown or time.monotonic() < due:
            return
        done, due = count(), time.monotonic() + (_BAR_SECONDS if has_bar else _LINE_SECONDS)
        if has_bar:
            advance(done - drawn)
            drawn = done
        else:
            logger.info(f"{title}: {done:,} of {total:,} shards after {time.monotonic() - started:.0f} s.")

    with progress_bar(title, total, has_bar) as advance:
        yield show

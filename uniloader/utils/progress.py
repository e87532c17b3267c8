"""Showing how far a long job has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from uniloader.utils.errors import printable


def shows_bars() -> bool:
    """Whether standard error is a terminal."""
    return Console(stderr=True).is_terminal


@contextmanager
def progress_bar(title: str, total: int, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Give the block a function that advances a bar. It appears on a terminal, until the block ends."""
    console, label = Console(stderr=True), TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # No thread may be drawing while a worker is forked.
    with Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not (shown and console.is_terminal),
    ) as progress:
        bar = progress.add_task(printable(title), total=total)
        yield lambda count: progress.update(bar, advance=count, refresh=True)

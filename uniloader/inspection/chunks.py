"""Going through a dataset's records in the worker pool, a chunk at a time, with a progress bar."""

from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from uniloader.loader.workers.pool import WorkerPool
from uniloader.loader.workers.request import Request, T
from uniloader.utils.errors import printable

CHUNK_SIZE = 64


def in_chunks(
    pool: WorkerPool, request: Callable[[Sequence[int]], Request[T]], indices: Sequence[int], title: str
) -> Iterator[T]:
    """Yield the result of `request(chunk)` for each chunk of `indices`, in order. A terminal shows a bar."""
    chunks = [indices[start : start + CHUNK_SIZE] for start in range(0, len(indices), CHUNK_SIZE)]
    console, label = Console(stderr=True), TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # No thread may be drawing while a worker is forked.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task(printable(title), total=len(indices))
        for chunk, result in zip(chunks, pool.map([request(chunk) for chunk in chunks]), strict=True):
            progress.update(bar, advance=len(chunk), refresh=True)
            yield result

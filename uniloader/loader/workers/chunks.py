"""Going through a dataset's records in the worker pool, a chunk at a time, with a progress bar."""

from collections.abc import Callable, Iterator, Sequence

from uniloader.loader.workers.pool import WorkerPool
from uniloader.loader.workers.request import Request, T
from uniloader.utils.progress import progress_bar

CHUNK_SIZE = 64


def in_chunks(
    pool: WorkerPool, request: Callable[[Sequence[int]], Request[T]], indices: Sequence[int], title: str
) -> Iterator[T]:
    """Yield the result of `request(chunk)` for each chunk of `indices`, in order. A terminal shows a bar."""
    chunks = chunks_of(indices)
    with progress_bar(title, len(indices)) as advance:
        for chunk, result in zip(chunks, pool.map([request(chunk) for chunk in chunks]), strict=True):
            advance(len(chunk))
            yield result


def chunks_of(indices: Sequence[int]) -> list[Sequence[int]]:
    """Cut `indices` into pieces for one request each."""
    return [indices[start : start + CHUNK_SIZE] for start in range(0, len(indices), CHUNK_SIZE)]

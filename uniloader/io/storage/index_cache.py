"""Tables that are built once, into Arrow files that all processes of a node memory-map."""

import bisect
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock

from uniloader.io.storage.concurrency import waiting
from uniloader.io.storage.settings import cache_dir
from uniloader.utils.atomic import PARTIAL_SUFFIX, atomic_path
from uniloader.utils.credentials import redact
from uniloader.utils.errors import ResourceError

logger = logging.getLogger(__name__)

Rows = Iterable[Mapping[str, Any] | pa.RecordBatch]

_INDEX_VERSION = 1
_ROWS_PER_BATCH = 16384


class Index:
    """A read-only table, whose rows read as dicts. It keeps no Python object per row; it pickles as a path.

    Attributes:
        table: The Arrow table.
        digest: A hash of the content of the files that it was built from. Loader states hold it.
        version: A text that changes when one of those files is touched, or an option changes.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.version = path.stem
        with pa.memory_map(str(path)) as file:  # the mapping outlives the descriptor
            self.table = pa.ipc.open_file(file).read_all()
        self.digest: str = self.table.schema.metadata[b"digest"].decode()
        batches = self.table.to_batches()
        self._columns = [list(zip(batch.schema.names, batch.columns, strict=True)) for batch in batches]
        self._starts = [0, *itertools.accumulate(len(batch) for batch in batches)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._path,)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> dict[str, Any]:
        row = range(len(self))[row]
        batch = bisect.bisect_right(self._starts, row) - 1
        row -= self._starts[batch]
        return {name: column[row].as_py() for name, column in self._columns[batch]}


def cached_index(
    kind: str,
    schema: pa.Schema,
    parse: Callable[[], Rows],
    stamps: Iterable[tuple[str, tuple[int, str]]],
    options: Mapping[str, Any] | None = None,
    digest: Callable[[], str] = lambda: "",
) -> Index:
    """The table of `parse()`, which runs only if the cache has none for these `stamps` and `options`.

    `stamps` pairs each file that the rows come from with its stamp, and `digest()` gives `Index.digest`.
    One process builds the table while the others wait.
    """
    files = [(redact(location), stamp) for location, stamp in stamps]
    identity = json.dumps([_INDEX_VERSION, str(schema), files, options], sort_keys=True)
    path = cache_dir() / "index" / f"{kind}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.arrow"
    if (index := _open_if_whole(path)) is not None:
        return index
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with waiting(), FileLock(path.with_suffix(".lock")):
            if (index := _open_if_whole(path)) is not None:
                return index
            for left_by_a_killed_builder in path.parent.glob(f".{path.name}.*{PARTIAL_SUFFIX}"):
                left_by_a_killed_builder.unlink()
            schema = schema.with_metadata({"digest": digest()})
            with atomic_path(path) as temporary, pa.ipc.new_file(str(temporary), schema) as writer:
                for batch in record_batches(parse(), schema):
                    writer.write_batch(batch)
    except OSError as error:
        raise unwritable_index(path, error) from error
    return Index(path)


def unwritable_index(path: Path, error: OSError) -> ResourceError:
    """The error for an index that cannot be stored in the cache."""
    return ResourceError(
        f"cannot write the index {path}: {error}. Set CACHE_DIR to a writable folder with free space."
    )


def record_batches(rows: Rows, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Gather dicts into record batches, and pass on the batches that are among them."""
    for are_batches, run in itertools.groupby(rows, key=lambda row: isinstance(row, pa.RecordBatch)):
        if are_batches:
            yield from run
            continue
        while chunk := list(itertools.islice(run, _ROWS_PER_BATCH)):
            yield pa.RecordBatch.from_pylist(chunk, schema=schema)


def table_of(rows: Iterator[tuple[Any, ...]], schema: pa.Schema) -> pa.Table:
    """A table in memory, of tuples that have the `schema`'s columns. Few of them are held at a time."""
    batches = []
    while chunk := list(itertools.islice(rows, _ROWS_PER_BATCH)):
        batches.append(pa.record_batch(list(zip(*chunk, strict=True)), schema=schema))
    return pa.Table.from_batches(batches, schema)


def _open_if_whole(path: Path) -> Index | None:
    if not path.exists():
        return None
    try:
        return Index(path)
    except (pa.ArrowInvalid, OSError) as error:
        logger.warning("The index %s is damaged (%s), and will be rebuilt.", path, error)
        return None

"""Annotations, parsed once into an Arrow file that all processes of a node memory-map."""

import bisect
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock

from uniloader.io import storage
from uniloader.io.storage.concurrency import for_each_file, waiting
from uniloader.io.storage.settings import cache_dir
from uniloader.utils.atomic import PARTIAL_SUFFIX, atomic_path
from uniloader.utils.credentials import redact, redacted_errors
from uniloader.utils.errors import DataError, ResourceError

logger = logging.getLogger(__name__)

Rows = Iterable[Mapping[str, Any] | pa.RecordBatch]

_INDEX_VERSION = 1
_ROWS_PER_BATCH = 16384
_DIGEST_BLOCK = 1 << 20
_CONTAINER_HEAD = 4096


class Index:
    """A read-only table. It holds no Python object per row, and pickles as its path."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.version = path.stem  # it changes when a file does, or an option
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


@redacted_errors()
def open_index(
    kind: str,
    schema: pa.Schema,
    parse: Callable[[], Rows],
    *,
    sources: Sequence[str] = (),
    containers: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
) -> Index:
    """The table of `parse()`, which runs only if no process has indexed these files with these options.

    Args:
        kind: The parser's name and version, such as `coco-captions-1`. Raise it when the rows change.
        parse: Yields rows as dicts, or whole record batches. They are written as they come.
        sources: Annotation files. All their bytes go into the index's `digest`.
        containers: Files that hold media, and are too large for that: their size and first bytes go in.
        options: Whatever else the rows depend on, as JSON data.
    """
    files = [*sources, *containers]
    stamps = list(zip(map(redact, files), for_each_file(storage.stamp, files), strict=True))
    identity = json.dumps([_INDEX_VERSION, str(schema), stamps, options], sort_keys=True)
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
            _write(path, schema.with_metadata({"digest": _digest(sources, containers)}), parse())
    except OSError as error:
        raise ResourceError(
            f"cannot write the index {path}: {error}. Set CACHE_DIR to a writable folder with free space."
        ) from error
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError, UnicodeEncodeError) as error:
        names = ", ".join(files[:3])
        raise DataError(f"{names}: a value has the wrong type or range ({error}). Fix the file.") from error
    return Index(path)


def _open_if_whole(path: Path) -> Index | None:
    if not path.exists():
        return None
    try:
        return Index(path)
    except (pa.ArrowInvalid, OSError) as error:
        logger.warning("The index %s is damaged (%s), and will be rebuilt.", path, error)
        return None


def _write(path: Path, schema: pa.Schema, rows: Rows) -> None:
    with atomic_path(path) as temporary, pa.ipc.new_file(str(temporary), schema) as writer:
        for batch in _record_batches(rows, schema):
            writer.write_batch(batch)


def _record_batches(rows: Rows, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    for are_batches, run in itertools.groupby(rows, key=lambda row: isinstance(row, pa.RecordBatch)):
        if are_batches:
            yield from run
            continue
        while chunk := list(itertools.islice(run, _ROWS_PER_BATCH)):
            yield pa.RecordBatch.from_pylist(chunk, schema=schema)


def _digest(sources: Sequence[str], containers: Sequence[str]) -> str:
    """Of content alone, so that it survives a copy to another disk and a change of the index's layout."""
    digest = hashlib.sha256()
    for location in sources:
        with storage.open_binary(location) as file:
            while block := file.read(_DIGEST_BLOCK):
                digest.update(block)
    for head in for_each_file(_size_and_head, containers):
        digest.update(head)
    return digest.hexdigest()[:32]


def _size_and_head(location: str) -> bytes:
    size = storage.stamp(location).size
    return b"%d;" % size + storage.read_bytes(location, 0, min(size, _CONTAINER_HEAD))

"""The index of a dataset: its annotation files, parsed once into a table in the cache."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from uniloader.io import storage
from uniloader.io.index.scans import ShardScans, head_of
from uniloader.io.storage.concurrency import for_each_file
from uniloader.io.storage.index_cache import Index, Rows, cached_index
from uniloader.utils.credentials import redacted_errors
from uniloader.utils.errors import DataError

_DIGEST_BLOCK = 1 << 20


@redacted_errors()
def open_index(
    kind: str,
    schema: pa.Schema,
    parse: Callable[[], Rows],
    *,
    sources: Sequence[str] = (),
    containers: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    key_column: str = "key",
    scans: ShardScans | None = None,
) -> Index:
    """The table of `parse()`, which runs only if no process has indexed these files with these options.

    Args:
        kind: The parser's name and version, such as `coco-captions-1`. Raise it when the rows change.
        schema: The table's columns.
        parse: Yields rows as dicts, or whole record batches. They are written as they come, and its notes
            are kept. It runs again if the index is damaged in mid-run: make it a method or a `partial` of
            one, which a spawned worker can be given.
        sources: Annotation files. All their bytes go into the index's `digest`.
        containers: Files that hold media, and are too large for that: their size and first bytes go in.
            Read them with their stamps, from `Index.stamps`.
        options: Whatever else the rows depend on, as JSON data.
        key_column: The column of the keys that `Index.public_name` keeps apart, if there is one.
        scans: Those of the `containers`, if `parse` joins them. All ranks make them before one runs it.

    Raises:
        DataError: A file is missing, or a value does not fit the `schema`.
        ResourceError: The cache cannot be written to, or a file changes while it is indexed.
    """
    files = [*sources, *containers]
    stamps = storage.stamps(sources) | (scans.stamps if scans else storage.stamps(containers))
    stamped = [(location, stamps[location]) for location in files]

    def digest() -> str:
        heads = (
            scans.heads() if scans else for_each_file(lambda file: head_of(file, stamps[file]), containers)
        )
        return _digest(sources, stamps, heads)

    try:
        return cached_index(
            kind, schema, parse, stamped, options, digest, key_column, prepare=scans.make if scans else None
        )
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError, UnicodeEncodeError) as error:
        names = ", ".join(files[:3])
        raise DataError(f"{names}: a value has the wrong type or range ({error}). Fix the file.") from error


def _digest(sources: Sequence[str], stamps: Mapping[str, storage.Stamp], heads: Iterable[bytes]) -> str:
    """A hash of content alone, which survives a copy to another disk and a change of the index's layout.

    It is taken after the parsing, so its reads also show that the files have not changed meanwhile.
    """
    digest = hashlib.sha256()
    for location in sources:
        with storage.open_binary(location, stamps[location]) as file:
            while block := file.read(_DIGEST_BLOCK):
                digest.update(block)
    for head in heads:
        digest.update(head)
    return digest.hexdigest()[:32]

"""Which of a dataset's shards have a part in the cache, and where."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import xxhash

from uniloader.io.index.journal import Entry, Journal
from uniloader.io.index.sharing import Job
from uniloader.io.storage.stamps import Stamp
from uniloader.utils.credentials import redact, without_user
from uniloader.utils.errors import ResourceError

# A job takes long enough to be worth a message and a claim, and is little to lose.
_BYTES_TO_OPEN, _BYTES_PER_JOB, _LEAST_JOBS = 1 << 16, 1 << 22, 100


class Scanned(NamedTuple):
    """A `shard`'s part of the index, and of the digest."""

    shard: int
    part: bytes
    head: bytes


class Result(NamedTuple):
    """What came of a job. It ends at a shard that has `failed`. The `error` is kept if it is a store's."""

    job: Job
    done: list[Scanned]
    failed: int | None = None
    error: ResourceError | None = None


class Places:
    """Where shards' parts belong. Those of one folder share a journal, whichever datasets they are in.

    Args:
        start: What the journals' paths start with.
        identity: All that a part depends on, besides its files.
        stamps: For each shard, of its file and then of any others that its scan reads.
    """

    def __init__(self, start: Path, identity: str, stamps: Iterable[Mapping[str, Stamp]]) -> None:
        self.folders, self.keys = list[Path](), list[bytes]()
        self.subjects, self.sizes = list[int](), list[int]()
        # Another user's folder or file would not be writable.
        identity, journals = f"{os.getuid()} {identity}", dict[str, Path]()
        self.claims = start.with_name(f"shards-{os.getuid()}.lock")
        for own in stamps:
            names = [without_user(name) if "@" in name else name for name in own]
            if (folder := names[0].partition("?")[0].rpartition("/")[0]) not in journals:
                name = hashlib.sha256(repr((identity, folder)).encode()).hexdigest()[:32]
                journals[folder] = start.with_name(f"{start.name}-{name}.shards")
            # It stays when a shard changes, or its URL is signed anew.
            self.subjects.append(xxhash.xxh3_64_intdigest(repr(redact(names[0])).encode()))
            self.folders.append(journals[folder])
            self.keys.append(
                xxhash.xxh3_128_digest(repr((identity, names, [*map(str, own.values())])).encode())
            )
            self.sizes.append(own[next(iter(own))].size + _BYTES_TO_OPEN)

    def jobs(self, singly: bool) -> Iterator[Job]:
        """All shards, cut into runs in the same way by every rank."""
        least, first, size = min(_BYTES_PER_JOB, sum(self.sizes) // _LEAST_JOBS), 0, 0
        for end, own in enumerate(self.sizes, 1):
            if (size := size + own) >= least or singly or end == len(self.sizes):
                yield Job(self.keys[first], range(first, end))
                first, size = end, 0


class Stock(AbstractContextManager["Stock"]):
    """The parts at these `places`. As a `Ledger`, it asks for the `wanted` shards, up to one that fails."""

    def __init__(self, places: Places) -> None:
        self._places, self.wanted = places, range(len(places.keys))
        self._journal = Journal(set(places.subjects))
        for folder in dict.fromkeys(places.folders):
            self._journal.read(folder)

    def __exit__(self, *exception: object) -> None:
        self._journal.close()

    def part(self, shard: int) -> bytes | None:
        """A shard's part, if there is a sound one."""
        return self._journal.get(self._places.keys[shard])

    def head(self, shard: int) -> bytes | None:
        """A shard's head, likewise."""
        return self._journal.get(self._places.keys[shard][::-1])

    def keep(self, done: Sequence[Scanned]) -> None:
        """Add parts to the cache."""
        for folder, run in itertools.groupby(done, lambda scanned: self._places.folders[scanned.shard]):
            entries = []
            for shard, part, head in run:
                key, subject = self._places.keys[shard], self._places.subjects[shard]
                entries += [Entry(key[::-1], subject, head), Entry(key, subject, part)]
            self._journal.add(folder, entries)

    def lacking(self, job: Job, look_again: bool = False) -> list[int]:
        """The wanted shards of `job` that have no part, as far as is known or else as the cache now says."""
        for folder in {self._places.folders[shard] for shard in job.shards} if look_again else ():
            self._journal.read(folder)
        return [n for n in job.shards if self._places.keys[n] not in self._journal and n in self.wanted]

    def enter(self, result: Result) -> Job:
        """Keep what a job has given, and return the job."""
        self.keep(result.done)
        if result.error:
            raise result.error
        if result.failed is not None:
            self.wanted = range(self.wanted.start, min(self.wanted.stop, result.failed))
        return result.job

    def count_done(self) -> int:
        """How many shards are known to have a part."""
        return sum(map(self._journal.__contains__, self._places.keys))

    def remove_outdated(self) -> None:
        """Delete the files that hold nothing but parts of former versions of these shards."""
        self._journal.remove_outdated(set(self._places.keys))

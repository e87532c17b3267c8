"""The log of bad samples, and the limit on their rate."""

import json
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from uniloader.loader.sources.base import BatchRequest
from uniloader.loader.workers.request import Fault
from uniloader.utils.errors import DataError, ResourceError
from uniloader.utils.keyed import hash_key

logger = logging.getLogger(__name__)

BAD_SAMPLES_NAME = "bad_samples.jsonl"
_VERSION = 1
_ENOUGH_SAMPLES = 100
_WARNINGS_PER_TASK = 10


class BadSampleLog:
    """Lists the records that failed in a file of JSON lines, and stops a run in which too many do.

    All ranks append to the one file: a line for each bad record, from each rank that finds it unlisted.
    """

    def __init__(self, path: Path, max_failure_rate: float, rank: int) -> None:
        self.path, self._limit, self._rank = path, max_failure_rate, rank
        self._tried: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._listed: set[tuple[str, int, bool]] = set()
        self._warned: defaultdict[str, set[int]] = defaultdict(set)

    def note(
        self, request: BatchRequest, delivered: int, faults: Sequence[Fault], fingerprint: Mapping[str, Any]
    ) -> None:
        """Account for a consumed batch. Raises once the task's failure rate is past the limit."""
        self._tried[request.name] += delivered + len(faults)
        self._failed[request.name] += len(faults)
        warned = self._warned[request.name]
        for fault in faults:
            if (entry := (request.name, fault.dataset_index, fault.blamed)) not in self._listed:
                self._append(request, fault, fingerprint)
                self._listed.add(entry)
            if fault.dataset_index not in warned and len(warned) < _WARNINGS_PER_TASK:
                warned.add(fault.dataset_index)
                logger.warning("Task %s, %s It is substituted; see %s.", request.name, fault.error, self.path)
        tried, failed = self._tried[request.name], self._failed[request.name]
        # Three standard deviations of slack, so that bad luck early on does not stop a healthy run.
        allowed = tried * self._limit + 3 * math.sqrt(tried * self._limit * max(0.0, 1 - self._limit))
        if faults and failed > allowed and (tried >= _ENOUGH_SAMPLES or self._limit == 0):
            raise DataError(
                f"task {request.name}: {failed} of {tried} samples failed, which is past the limit of "
                f"{self._limit:.1%}. The last was {faults[-1].error} All are in {self.path}. Fix them, or "
                "raise DATALOADER.MAX_FAILURE_RATE."
            )

    def recall(self, task: str, fingerprint: Mapping[str, Any]) -> dict[int, Fault]:
        """Read what earlier runs listed for this task and data. Returns what crashed or hung a worker."""
        wanted = task, _data_id(fingerprint)
        entries = [entry for entry in read_log(self.path) if (entry.get("task"), entry.get("data")) == wanted]
        self._listed.update((task, entry["index"], entry["blamed"]) for entry in entries)
        return {e["index"]: Fault(e["index"], e["key"], e["error"], True) for e in entries if e["blamed"]}

    def _append(self, request: BatchRequest, fault: Fault, fingerprint: Mapping[str, Any]) -> None:
        entry = {
            "version": _VERSION,
            "task": request.name,
            "step": request.step,
            "rank": self._rank,
            "key": fault.key,
            "index": fault.dataset_index,
            "data": _data_id(fingerprint),
            "error": fault.error,
            "blamed": fault.blamed,
        }
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "ab", buffering=0) as file:  # one write, so that ranks' lines do not mix
                file.write(json.dumps(entry).encode() + b"\n")
        except OSError as error:
            raise ResourceError(f"cannot write {self.path}: {error}. Set a writable OUTPUT_DIR.") from error


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the entries of a file of JSON lines that a run appends to. It may be absent, or end mid-line."""
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            yield from [json.loads(line)] if line.strip() else []
        except ValueError:
            logger.warning("%s, line %d is cut short, as by a kill, and is passed over.", path, number)


def _data_id(fingerprint: Mapping[str, Any]) -> str:
    return f"{hash_key(json.dumps(fingerprint, sort_keys=True)):016x}"

"""Going through datasets with the worker pool, and what only shows across records."""

from array import array
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from uniloader.datasets.regions.base import RegionDataset
from uniloader.inspection.check.annotations import noted_fault
from uniloader.inspection.check.examiner import Examine, ExamineRequest, Seen, text_encoders
from uniloader.inspection.check.report import Finding, Report, Truncation
from uniloader.inspection.check.sources import Source
from uniloader.loader.workers.pool import PoolOptions, WorkerPool
from uniloader.utils.errors import printable
from uniloader.utils.keyed import Permutation, hash_key

SAMPLE_SIZE = 512

_MOST_TRUNCATED = 0.5
_EXAMPLES = 5
_RECORDS_AT_ONCE = 64


def sample_of(source: Source, seed: int) -> list[int]:
    """The indices of up to `SAMPLE_SIZE` random records, in order."""
    size = len(source.dataset)
    if size <= SAMPLE_SIZE:
        return list(range(size))
    return sorted(Permutation(size, hash_key(seed, "check")).take(np.arange(SAMPLE_SIZE)).tolist())


def scan(
    options: PoolOptions, wanted: Mapping[Source, Sequence[int]], signatures: bool = False
) -> Iterator[tuple[Source, list[Seen]]]:
    """The wanted records, a few at a time and in order. A terminal shows the progress."""
    examiners = {
        f"{number} ({source.name})": (Examine(source.name, source, signatures), indices)
        for number, (source, indices) in enumerate(wanted.items())
        if len(indices)
    }
    pool = WorkerPool(options, {name: stage for name, (stage, _) in examiners.items()})
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    # Without a thread that refreshes it, since workers are forked meanwhile.
    progress = Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    with pool, progress:
        for name, (stage, indices) in examiners.items():
            bar = progress.add_task(printable(stage.source.name), total=len(indices))
            starts = range(0, len(indices), _RECORDS_AT_ONCE)
            for seen in pool.map([ExamineRequest(name, indices[i : i + _RECORDS_AT_ONCE]) for i in starts]):
                progress.update(bar, advance=len(seen), refresh=True)
                yield stage.source, seen


class Tally:
    """What was seen of one dataset. It keeps two numbers per record, and no text."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.findings: list[Finding] = []
        self._has_media = False
        self._indices, self._key_hashes = array("q"), array("Q")
        self._truncation = {
            task: Truncation(task, source.name, encoder.max_length)
            for task, encoder in text_encoders(source).items()
        }

    def add(self, seen: Seen) -> None:
        """Count one record."""
        self.findings += seen.findings
        if seen.key is None:
            return
        self._has_media |= seen.has_media
        self._indices.append(seen.index)
        self._key_hashes.append(hash_key(seen.key))
        for task, (texts, truncated) in seen.texts.items():
            figure = self._truncation[task]
            figure.texts += texts
            figure.truncated += truncated
            if truncated and len(figure.keys) < _EXAMPLES:
                figure.keys.append(seen.key)

    def conclude(self, options: PoolOptions, report: Report) -> None:
        """Add all that was found to `report`. Records with equal keys are read again, to name them."""
        report.findings += [*self.findings, *self._noted_elsewhere(), *self._duplicates(options)]
        for figure in self._truncation.values():
            report.truncation += [figure] if figure.texts else []
            # Cutting the paragraphs of a corpus is usual. Cutting most captions is not.
            if self._has_media and figure.truncated > _MOST_TRUNCATED * figure.texts:
                message = (
                    f"{figure.truncated / figure.texts:.0%} of the texts are cut at {figure.max_length} "
                    "tokens, as in this record. Raise the task's MAX_LENGTH, or split the texts."
                )
                report.findings.append(
                    self.source.finding("truncated_text", message, tasks=[figure.task], key=figure.keys[0])
                )

    def _noted_elsewhere(self) -> list[Finding]:
        """What the dataset says of the records that were not read."""
        reported = {finding.message for finding in self.findings}
        dataset = self.source.dataset
        problems = dataset.problems() if isinstance(dataset, RegionDataset) else ()
        return [self.source.finding(*noted_fault(problem)) for problem in problems if problem not in reported]

    def _duplicates(self, options: PoolOptions) -> Iterator[Finding]:
        _, groups, counts = np.unique(self._key_hashes, return_inverse=True, return_counts=True)
        suspects = np.asarray(self._indices)[counts[groups] > 1].tolist()
        firsts: dict[str | None, Seen] = {}
        for _, chunk in scan(options, {self.source: suspects}):
            for seen in chunk:
                if (first := firsts.setdefault(seen.key, seen)) is not seen:
                    other = ", ".join(filter(None, (f"record {first.index}", first.source, first.file)))
                    message = f"record {seen.index} has the same key as {other}. Rename or remove one."
                    yield self.source.finding(
                        "duplicate_key", message, key=seen.key, file=seen.file, source=seen.source
                    )

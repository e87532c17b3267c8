"""The faults of conversations and answers that need no pixels, which are looked for in every record."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from uniloader.inspection.check.report import Finding
from uniloader.inspection.check.scan import Source
from uniloader.inspection.conversations import Turns
from uniloader.loader.pipeline.read import Read, missing_fields
from uniloader.loader.pipeline.stage import Item, Stage
from uniloader.loader.run_setup import RunSetup, TaskSetup
from uniloader.loader.workers.chunks import in_chunks
from uniloader.loader.workers.pool import WorkerPool
from uniloader.loader.workers.request import Request, Skip
from uniloader.processing.answer_spans import is_answer
from uniloader.processing.chat import NothingToLearnError
from uniloader.structures import Record, Sample
from uniloader.structures.messages import MarkerError, Message
from uniloader.structures.record import split_media
from uniloader.structures.traits import DatasetTraits, TaskTraits
from uniloader.tasks.answers import answers_of
from uniloader.tasks.processed import Chat, ProcessedVqa
from uniloader.tasks.vqa import Vqa
from uniloader.utils.errors import DataError
from uniloader.utils.keyed import keyed_rng

_KINDS = {MarkerError: "bad_markers", NothingToLearnError: "nothing_to_learn"}

TurnFaults = dict[int, list[Finding]]
"""The findings of each faulty record, by its index."""


def turn_faults(run: RunSetup, source: Source) -> TurnFaults | None:
    """Look through all the source's records, or return None if no `Chat` or `Vqa` task reads them."""
    tasks = [name for name, traits in source.tasks.items() if _is_checked(traits.component)]
    if not tasks:
        return None
    setups = [without_limits(run.task(name, source.splits[name])) for name in tasks]
    stage = _LookAtTurns(source.name, source, {s.name: (s.task, Turns.of_task(s)) for s in setups})
    with WorkerPool(run.pool_options, {source.name: stage}) as pool:
        request, indices = partial(_TurnsRequest, source.name), range(len(source.dataset))
        return dict(
            pair for chunk in in_chunks(pool, request, indices, source.name) for pair in chunk.items()
        )


def without_limits(setup: TaskSetup) -> TaskSetup:
    """Make a setup, whose task is not built yet, build it without `MAX_LENGTH` and `PACK`. Return it."""
    if isinstance(setup.cfg.TYPE, dict):
        setup.cfg.TYPE.pop("MAX_LENGTH", None)
    setup.cfg.PACK = None
    return setup


def fault_of(source: Source, task: str, record: Record, error: DataError, remark: str = "") -> Finding:
    """Return the finding for a record that the `task` refuses."""
    kind = _KINDS.get(type(error), "bad_sample")
    return source.finding(kind, f"{error}{remark}", tasks=[task], **place_of(record))


def place_of(record: Record) -> dict[str, Any]:
    """Return the record's `key`, and the file and row that are its `source`."""
    return {"key": record.key, "source": None if record.source is None else str(record.source)}


def _is_checked(task: Any) -> bool:
    return isinstance(task, ProcessedVqa | Vqa) or (isinstance(task, Chat) and "messages" in task.requires)


@dataclass(frozen=True)
class _TurnsRequest(Request[TurnFaults]):
    indices: Sequence[int]

    def run(self, handler: "_LookAtTurns", skip: Skip) -> TurnFaults:
        items = handler(handler.read.at(self.indices, skip))
        return {item.index: findings for item in items if (findings := handler.findings(item))}


class _ReadTurns(Read):
    """A `Read` that leaves a `MarkerError` in the item's `encoded`, as a fault has only its message."""

    def apply(self, item: Item) -> None:
        try:
            super().apply(item)
        except MarkerError as error:
            item.encoded = error
            raise


@dataclass
class _LookAtTurns(Stage):
    """A stage that follows `Read`, and leaves a list of findings in the item's `encoded`."""

    source: Source
    tasks: Mapping[str, tuple[Any, Turns | None]]

    def __post_init__(self) -> None:
        self.read = _ReadTurns(self.task_name, DatasetTraits.of(self.source.dataset), TaskTraits(None))

    def findings(self, item: Item) -> list[Finding]:
        """Those of an item that has been through this stage, or that could not be read."""
        if item.fault is None:
            return item.encoded
        finding = self.source.unread(item.fault)
        return [replace(finding, kind=_KINDS.get(type(item.encoded), finding.kind))]

    def apply(self, item: Item) -> None:
        item.encoded = [*self._faults(item.record)]

    def _faults(self, record: Record) -> Iterator[Finding]:
        singles = split_media(record)
        images = sum(single.image is not None for single in singles)
        sample = Sample(record=record, images=[None] * images, videos=[None] * (len(singles) - images))
        for name, (task, turns) in self.tasks.items():
            if isinstance(task, Chat) and missing_fields(record, task.requires):
                continue  # which is a finding of another kind
            try:
                messages = turns(sample).messages if turns else ()
                if isinstance(task, Chat):
                    _require_trained_turn(task, record, messages)
                elif not answers_of(record) and self.source.stage == "train":
                    raise NothingToLearnError(
                        "it has no answer. Give its dataset the ANNOTATIONS, or remove the record."
                    )
            except DataError as error:
                yield fault_of(self.source, name, record, error)


def _require_trained_turn(task: Chat, record: Record, messages: Sequence[Message]) -> None:
    """A last answer that is not left out is always trained. On any other, the task itself judges the text."""
    last = next(filter(is_answer, reversed(messages)), None)
    if last is None or 0 in (last.get("weight"), last.get("loss")):
        texts = [
            {**m, "content": [part for part in m["content"] if part["type"] == "text"]} for m in messages
        ]
        task.encode(Sample(record=replace(record, messages=texts)), keyed_rng(0))

"""How many tokens a task's samples have, measured through its transforms and its processor."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from uniloader.inspection.check.report import BLANK_SIDE, Finding, Lengths, Report
from uniloader.inspection.check.scan import Source
from uniloader.inspection.check.turns import fault_of, place_of, without_limits
from uniloader.loader.build import build_pipeline
from uniloader.loader.pipeline.pipeline import Pipeline
from uniloader.loader.pipeline.stage import Item, Stage
from uniloader.loader.run_setup import RunSetup
from uniloader.loader.workers.chunks import in_chunks
from uniloader.loader.workers.pool import WorkerPool
from uniloader.loader.workers.request import Request, Skip
from uniloader.processing.huggingface import NO_LIMIT
from uniloader.structures.traits import DatasetTraits
from uniloader.utils import activity
from uniloader.utils.errors import DataError
from uniloader.utils.keyed import hash_key

_BLANK = np.zeros((BLANK_SIDE, BLANK_SIDE, 3), np.uint8)
_WITH_BLANKS = f" (Measured with blank {BLANK_SIDE}x{BLANK_SIDE} images, as its own cannot be read.)"


class _Measured(NamedTuple):
    """One record. `whole` counts its tokens, and `kept` what the limits leave: 0 if it is refused."""

    place: dict[str, Any]
    whole: int
    kept: int
    has_blanks: bool
    finding: Finding | None


def measure_lengths(run: RunSetup, source: Source, task: str, indices: Sequence[int], report: Report) -> None:
    """Add to `report` the lengths of these records for the `task`, and the faults that they show."""
    pack = run.task(task, source.splits[task]).pack
    setup = without_limits(run.task(task, source.splits[task]))
    limit = setup.processor.max_length if setup.processor.max_length < NO_LIMIT else None
    stage = _Measure(task, source, setup.task, limit, pack.max_tokens if pack else None)
    pipeline = build_pipeline(setup)
    read = replace(pipeline.read, dataset=DatasetTraits.of(source.dataset))
    pipeline = replace(pipeline, read=read, plan=replace(pipeline.plan, read=read), encode=stage)
    with WorkerPool(run.pool_options, {task: pipeline}) as pool:
        chunks = in_chunks(pool, partial(_LengthsRequest, task), indices, f"{source.name}, lengths")
        measured = [one for chunk in chunks for one in chunk]
    report.findings += [one.finding for one in measured if one.finding]
    if not (measured := [one for one in measured if one.whole]):
        return
    longest, cut = max(measured, key=lambda one: one.whole), [m for m in measured if 0 < m.kept < m.whole]
    median, high = np.percentile([one.whole for one in measured], [50, 95], method="inverted_cdf").tolist()
    figures = Lengths(
        task=task,
        dataset=source.name,
        stage=source.stage,
        records=len(source.dataset),
        measured=len(measured),
        with_blank_images=sum(one.has_blanks for one in measured),
        median=median,
        percentile_95=high,
        longest=longest.whole,
        longest_at=longest.place,
        max_length=stage.max_length,
        max_tokens=stage.max_tokens,
        cut=len(cut),
        cut_at=[one.place for one in cut],
        cut_to_nothing=sum(not one.kept for one in measured),
        model_limit=limit,
        over_model_limit=sum(one.kept > limit for one in measured) if limit else 0,
    )
    report.lengths.append(figures)


@dataclass(frozen=True)
class _LengthsRequest(Request[list[_Measured]]):
    indices: Sequence[int]

    def run(self, handler: Pipeline, skip: Skip) -> list[_Measured]:
        items = handler.load([(index, hash_key(self.name, index)) for index in self.indices], skip)
        failed = (item for item in items if item.fault is not None and item.record is not None)
        again = {item.index: _with_blanks(item) for item in failed}
        handler.encode(handler.render(handler.plan([*again.values()])))
        items = [again.get(item.index, item) for item in items]
        return [item.encoded for item in items if item.fault is None]


def _with_blanks(item: Item) -> Item:
    """A new item for the same record, but with blank images. Any other fault of it will come again."""
    record = item.record
    if record.image is not None:
        record = replace(record, image=_BLANK, boxes=None)
    elif record.has_lists and record.images:
        record = replace(record, images=[_BLANK] * len(record.images), boxes=None)
    return Item(item.index, item.key, record=record, as_lists=item.as_lists)


@dataclass
class _Measure(Stage):
    """Takes the place of `Encode`, and leaves a `_Measured`. `uncut` is the task without its limits."""

    source: Source
    uncut: Any
    model_limit: int | None
    max_tokens: int | None

    def __post_init__(self) -> None:
        self._task = self.source.tasks[self.task_name].component
        self.max_length: int | None = self._task.max_length

    def apply(self, item: Item) -> None:
        activity.enter("encode")
        record, whole, kept, finding = item.record, 0, 0, None
        remark = _WITH_BLANKS if item.media[0].record.image is _BLANK else ""
        try:
            encoded = self.uncut.encode(item.sample, copy.deepcopy(item.rng))
            whole = encoded.get("whole_length") or _length(encoded)
            may_be_cut = any(limit and whole > limit for limit in (self.max_length, self.max_tokens))
            kept = _length(self._task.encode(item.sample, item.rng) if may_be_cut else encoded)
        except DataError as error:
            finding = fault_of(self.source, self.task_name, record, error, remark)
        if self.model_limit and kept > self.model_limit:
            message = (
                f"it has {kept:,} tokens, and the model takes {self.model_limit:,}. Set or lower the task's "
                f"MAX_LENGTH, or let the processor take fewer pixels.{remark}"
            )
            finding = self.source.finding("too_long", message, tasks=[self.task_name], **place_of(record))
        item.encoded = _Measured(place_of(record), whole, kept, bool(remark), finding)
        item.media.clear()


def _length(encoded: dict[str, Any]) -> int:
    """An encoder-decoder's `labels` are a text of their own, and it may have no other."""
    inputs = encoded["inputs"]
    return max((inputs[name].shape[1] for name in ("input_ids", "labels") if name in inputs), default=0)

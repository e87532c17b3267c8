"""Filling the tasks' media caches ahead of a run, in the order in which the data is stored."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.random import Generator
from rich.console import Console
from rich.progress import track

from uniloader.config import CfgNode
from uniloader.inspection.cache_stores import chosen_tasks
from uniloader.io.caches.base import MediaCache
from uniloader.io.video.clip import Clip
from uniloader.loader.assembly import assemble
from uniloader.loader.pipeline.collate import Fault, Job, Parcel
from uniloader.loader.pipeline.stages import Pipeline
from uniloader.loader.run_setup import TaskSetup
from uniloader.loader.workers.pool import WorkerPool
from uniloader.structures import Batch, Sample
from uniloader.transforms.canvas import Canvas, Deferred
from uniloader.utils.activity import still_alive
from uniloader.utils.errors import ConfigError

_RECORDS_PER_JOB = 64
_FRAMES_PER_READ = 32
_ANY_SMALL_SIZE = (16, 16)


@dataclass
class Filled:
    """How far one dataset got. `refusal` says why its cache took no more."""

    name: str
    records: int
    visited: int = 0
    unreadable: int = 0
    first_fault: str = ""
    refusal: str = ""

    def __str__(self) -> str:
        text = f"{self.name}: went through {self.visited:,} of {self.records:,} records."
        if self.unreadable:
            text += f" {self.unreadable:,} cannot be read. First, {self.first_fault}"
        return text + (f" The cache does not hold them all: {self.refusal}." if self.refusal else "")


def fill_caches(cfg: CfgNode, tasks: Sequence[str] = ()) -> Iterator[Filled]:
    """Each task's training data, and its test sets where evaluation uses the cache."""
    shared: dict[Any, Any] = {}
    setups = [TaskSetup(cfg, name, shared=shared) for name in chosen_tasks(cfg, tasks)]
    if all(setup.cfg.CACHE is None for setup in setups):
        raise ConfigError("no task has a CACHE to fill. Set one, as in TASK_DEFAULTS.CACHE ResizedCache.")
    done = set()
    for task in (setup for setup in setups if setup.cfg.CACHE is not None):
        tests = [TaskSetup(cfg, task.name, split, shared=shared) for split in task.cfg.TEST]
        for setup in [task, *tests] if task.cfg.TRAIN else tests:
            pipeline, _ = assemble(setup, torch.device("cpu"))
            if pipeline.cache is None or not getattr(setup.task, "uses_pixels", True):
                continue
            if (work := (id(setup.dataset), pipeline.cache.store.folder)) not in done:
                done.add(work)
                yield _fill(cfg, f"{setup.name}/{setup.split or 'train'}", _Filler(pipeline, pipeline.cache))


def _fill(cfg: CfgNode, name: str, filler: "_Filler") -> Filled:
    filled = Filled(name, len(filler.pipeline.dataset))
    numbers = range(-(-filled.records // _RECORDS_PER_JOB))
    pool = WorkerPool(cfg, {name: filler}, 0)
    # No thread may be drawing while a worker is forked.
    bar = {"console": Console(stderr=True), "auto_refresh": False, "disable": not sys.stderr.isatty()}
    try:
        for number in track(numbers, "Filling", transient=True, **bar):  # type: ignore[arg-type]
            parcel = pool.fetch(Job(name, number), (Job(name, later) for later in numbers[number + 1 :]))
            filled.visited = min(filled.records, (number + 1) * _RECORDS_PER_JOB)
            filled.unreadable += len(parcel.faults)
            filled.first_fault = filled.first_fault or next((fault.error for fault in parcel.faults), "")
            if refusal := parcel.batch["refusal"]:
                filled.refusal = refusal
                break
    finally:
        pool.close()
    return filled


class _Filler:
    """A producer that opens each record's media as training would, and makes nothing of them."""

    def __init__(self, pipeline: Pipeline, cache: MediaCache) -> None:
        self.pipeline = dataclasses.replace(pipeline, task=_NoTask(), transforms=[_ReadEveryFrame()])
        self._cache = cache

    def produce(self, job: Job, blamed: Mapping[int, Fault]) -> Parcel:
        first = job.number * _RECORDS_PER_JOB
        indices = range(len(self.pipeline.dataset))[first : first + _RECORDS_PER_JOB]
        results = self.pipeline.load([(index, 0) for index in indices], blamed)
        faults = [result for result in results if isinstance(result, Fault)]
        return Parcel({"refusal": self._cache.store.refusal}, faults=faults)


class _NoTask:
    requires = ()

    def encode(self, sample: Sample, rng: Generator) -> dict[str, Any]:
        return {}

    def collate(self, items: Sequence[dict[str, Any]]) -> Batch:
        return {}


class _ReadEveryFrame(Deferred):
    """An image is cached by being opened, and a frame by being read."""

    def draw(self, canvas: Canvas, sample: Sample, rng: Generator) -> Sample:
        if isinstance(clip := canvas.source, Clip):
            for start in range(0, len(clip.span), _FRAMES_PER_READ):
                clip.frames.read(
                    list(clip.span[start : start + _FRAMES_PER_READ]), _ANY_SMALL_SIZE, "bilinear"
                )
                still_alive()
        canvas.replace(None)
        return sample

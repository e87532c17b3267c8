"""Timing each task's loader, stage by stage, and the model's step on its batches. Nothing is written."""

import itertools
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from uniloader.config import CfgNode
from uniloader.config.components import located
from uniloader.config.tasks import require_choice
from uniloader.engine.distributed.gradients import GradientComputer
from uniloader.engine.distributed.parallel import current_device
from uniloader.engine.trainer import PRECISIONS, DefaultTrainer
from uniloader.inspection.cache_stores import chosen_tasks
from uniloader.loader.build import build_device_stage, build_stream
from uniloader.loader.pipeline.collate import HostBatch
from uniloader.loader.pipeline.device import Buffers
from uniloader.loader.pipeline.fingerprint import FingerprintRequest
from uniloader.loader.run_setup import RunSetup, TaskSetup
from uniloader.loader.sources.base import BatchRequest
from uniloader.loader.workers.pool import WorkerPool
from uniloader.loader.workers.request import Fault, Request, Skip
from uniloader.structures import Batch
from uniloader.utils import activity
from uniloader.utils.errors import ConfigError
from uniloader.utils.topology import Topology

WORKER_STAGES = ("read", "decode", "cache", "transform", "tokenise", "collate")

_SHOWN_AS = {"sample": "read", "encode": "tokenise"}
_WARM_UP_ROUNDS = 2


@dataclass
class TaskTimes:
    """Seconds per batch. Each of the `stages` is the time of the one process that does it."""

    name: str
    weight: float
    samples: int
    loader: float
    stages: dict[str, float]
    cache: str | None = None
    substitutes: int = 0
    model: float | None = None


@dataclass
class Measurement:
    tasks: list[TaskTimes]
    device: str
    cores: int
    """That one rank may count on."""
    workers: int
    decode: str
    precision: str


def measure(
    cfg: CfgNode, tasks: Sequence[str] = (), seconds: float = 3.0, model: bool = True, ranks: int = 1
) -> Measurement:
    """Each task alone, as the first of `ranks` on this machine. The model runs while no worker does."""
    run = RunSetup(cfg, Topology(0, ranks))
    setups = [run.task(name) for name in chosen_tasks(cfg, tasks)]
    setups = [setup for setup in setups if setup.cfg.TRAIN and (setup.cfg.WEIGHT > 0 or tasks)]
    if not setups:
        raise ConfigError("nothing to measure. Give a task TRAIN data and a WEIGHT above 0.")
    device = current_device()
    measured = [_time_loader(setup, cfg.SEED, device, seconds) for setup in setups]
    if model:
        _time_model(cfg, measured, device, seconds)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    settings = cfg.DATALOADER.NUM_WORKERS, cfg.DATALOADER.DECODE, cfg.SOLVER.PRECISION
    return Measurement([times for times, _ in measured], device.type, max(1, cores // ranks), *settings)


@dataclass(frozen=True)
class _TimedRequest(Request[tuple[HostBatch, dict[str, float]]]):
    """Sends along what its process has spent since its last batch, so that that one's stacking counts too."""

    number: int
    seed: int

    def run(self, handler: Any, skip: Skip) -> tuple[HostBatch, dict[str, float]]:
        return BatchRequest(self.name, self.number, self.seed).run(handler, skip), activity.take_laps()


def _time_loader(
    setup: TaskSetup, seed: int, device: torch.device, seconds: float
) -> tuple[TaskTimes, Batch]:
    name, options = setup.name, setup.run.pool_options
    stream, device_stage = build_stream(setup), build_device_stage(setup, device, Buffers())
    pool = WorkerPool(options, {name: stream})
    numbers = itertools.count()
    spent: defaultdict[str, float] = defaultdict(float)
    faults: list[Fault] = []

    def one_round() -> Batch:
        """A batch from each worker: they tend to finish together, so a part of a round would mislead."""
        for number in itertools.islice(numbers, per_round):
            upcoming = (_TimedRequest(name, later, seed) for later in itertools.count(number + 1))
            host, laps = pool.fetch(_TimedRequest(name, number, seed), upcoming)
            activity.enter("")
            for stage, lap in laps.items():
                spent[_SHOWN_AS.get(stage, stage)] += lap
            faults.extend(host.faults)
            start = time.perf_counter()
            batch = device_stage(host)
            spent["transfer"] += _when_done(device) - start
        return batch

    per_round = max(1, options.workers)
    try:
        with located(setup.data_place):
            pool.fetch(FingerprintRequest(name))
        for _ in range(_WARM_UP_ROUNDS):
            one_round()
        spent.clear()
        faults.clear()
        start, batches = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds or batches < _WARM_UP_ROUNDS * per_round:
            batch, batches = one_round(), batches + per_round
    finally:
        pool.close()
        activity.stop_laps()
    stages = {stage: spent[stage] / batches for stage in (*WORKER_STAGES, "transfer")}
    cache = None if setup.cache is None else type(setup.cache).__name__
    samples = setup.batch_size // setup.topology.world_size
    return TaskTimes(name, setup.cfg.WEIGHT, samples, elapsed / batches, stages, cache, len(faults)), batch


def _time_model(
    cfg: CfgNode, measured: Sequence[tuple[TaskTimes, Batch]], device: torch.device, seconds: float
) -> None:
    """Forward, backward and update, as in training."""
    dtype = PRECISIONS[require_choice(cfg.SOLVER, "PRECISION", PRECISIONS)]
    model = DefaultTrainer.build_model(cfg).to(device).train()
    optimizer = DefaultTrainer.build_optimizer(cfg, model)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    gradients, accum_steps = GradientComputer(model, device, dtype, scaler), cfg.DATALOADER.ACCUM_STEPS
    for times, batch in measured:
        steps: list[float] = []
        while len(steps) < 3 or sum(steps[1:]) < seconds:  # the first warms up
            start = _when_done(device)
            optimizer.zero_grad()
            gradients(times.name, [dict(batch) for _ in range(accum_steps)], 1.0)
            scaler.step(optimizer)
            scaler.update()
            steps.append(_when_done(device) - start)
        times.model = statistics.median(steps[1:]) / accum_steps


def _when_done(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()

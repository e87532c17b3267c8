"""A measurement in words: the table, the stage that limits the run, and the settings that would help."""

import math
import statistics
from collections.abc import Iterator

from uniloader.inspection.bench import WORKER_STAGES, Measurement, TaskTimes
from uniloader.utils.errors import printable
from uniloader.utils.tables import format_table

_PIXEL_CACHES = ("ResizedCache", "DecodedCache")


def report(measurement: Measurement) -> str:
    """Return the text that `uniloader bench` prints."""
    tasks, workers, stage = measurement.tasks, measurement.workers, limiting_stage(measurement)
    samples, model = _mean(tasks, [t.samples for t in tasks]), _mean(tasks, [t.model or 0.0 for t in tasks])
    loader = _mean(tasks, [task.loader for task in tasks])
    speed = f"Mixed by WEIGHT, the loader gives {samples / loader:,.0f} samples/s"
    lines = [
        f"One rank on {measurement.device}, with {workers} worker(s) and {measurement.cores} core(s).\n",
        f"{_table(tasks)}\n",
        f"{speed}, and the model takes {samples / model:,.0f}." if model else f"{speed}.",
        f"The stage that limits the run: {stage}.",
        *(f"- {advice}" for advice in _advice(measurement, stage)),
        *(
            f"Task {task.name} met {task.substitutes} unreadable sample(s), whose substitutes took time too."
            for task in tasks
            if task.substitutes
        ),
    ]
    return printable("\n".join(lines))


def limiting_stage(measurement: Measurement) -> str:
    """Return the name of the stage that limits the run, or "model".

    Workers run beside the training process, which does the transfer and the model's step in turn.
    """
    tasks, workers = measurement.tasks, measurement.workers
    stages = {stage: _mean(tasks, [task.stages[stage] for task in tasks]) for stage in tasks[0].stages}
    model = _mean(tasks, [task.model or 0.0 for task in tasks])
    transfer = stages.pop("transfer") if workers else 0.0  # with no worker, it is one stage among the others
    if model + transfer > sum(stages.values()) / max(1, workers):
        return "model" if model > transfer else "transfer"
    return max(stages, key=stages.__getitem__)


def _table(tasks: list[TaskTimes]) -> str:
    stages = [s for s in (*WORKER_STAGES, "transfer") if s != "cache" or any(t.stages[s] for t in tasks)]
    rows = [
        ["Task", *(task.name for task in tasks)],
        ["Samples per batch", *(f"{task.samples:,}" for task in tasks)],
        ["Loader, samples/s", *(f"{task.samples / task.loader:,.0f}" for task in tasks)],
        ["Milliseconds per batch:"],
        *([f"  {stage}", *(f"{1000 * task.stages[stage]:,.1f}" for task in tasks)] for stage in stages),
    ]
    if tasks[0].model is not None:
        rows.insert(3, ["Model, samples/s", *(f"{t.samples / (t.model or math.inf):,.0f}" for t in tasks)])
        rows.append(["  model step", *(f"{1000 * (task.model or 0.0):,.1f}" for task in tasks)])
    return format_table(rows, "<" + ">" * len(tasks))


def _advice(measurement: Measurement, stage: str) -> Iterator[str]:
    if stage == "model":
        yield "The loader keeps up, so a faster one would gain little."
        if measurement.device == "cuda" and measurement.precision == "float32":
            yield "SOLVER.PRECISION bfloat16 would shorten the model's step."
        elif measurement.device == "cpu":
            yield "A GPU, a smaller MODEL.BACKBONE or a smaller SIZE in TRANSFORMS would shorten its step."
        return
    task = max(measurement.tasks, key=lambda task: task.stages[stage] * (task.weight or 1))
    yield from _advice_on_task(task, stage, measurement.decode == "exact")
    workers, spare_cores = measurement.workers, max(1, measurement.cores - 1)
    if stage == "transfer":
        yield "It also runs Normalize and what follows it. Workers would share a transform listed before."
    elif workers < spare_cores:
        yield f"DATALOADER.NUM_WORKERS {spare_cores} would use the cores that are idle."
    elif stage == "read":
        yield f"DATALOADER.NUM_WORKERS {2 * workers} would help if the workers mostly wait for storage."
    else:
        yield "The workers use all cores, so a higher DATALOADER.NUM_WORKERS needs more of those."


def _advice_on_task(task: TaskTimes, stage: str, exact: bool) -> Iterator[str]:
    key = f"TASKS.{task.name}"
    if task.stages["cache"] and stage in ("read", "decode", "cache"):
        yield f"The cache of {task.name} is cold or full. Run `uniloader cache`, or raise {key}.CACHE.MAX_GB."
    elif stage == "read" and task.stages["decode"]:
        if task.cache is None:
            yield f"{key}.CACHE OriginalCache keeps slow or remote files on this machine."
            yield "For remote files, a higher STORAGE.CONCURRENCY keeps more reads in flight."
        else:
            yield f"{key}.CACHE.FOLDER under /dev/shm keeps the cache in memory."
    elif stage in ("decode", "transform") and task.stages["decode"] and task.cache not in _PIXEL_CACHES:
        yield f"{key}.CACHE ResizedCache decodes and resizes each large image only once."
        if exact:
            yield "DATALOADER.DECODE fast decodes at a smaller scale, and resizes once."
    elif stage == "decode" and task.cache == "ResizedCache":
        yield f"{key}.CACHE DecodedCache needs no decoding, and several times the space."
    if stage == "transform":
        yield f"In {key}.TRANSFORMS, put resizes and crops before the transforms that work on pixels."
    elif stage == "tokenise":
        yield f"This is the task's `encode`. A fast {key}.TOKENIZER, or less text, would shorten it."
    elif stage in ("collate", "transfer"):
        yield f"This stage copies the batch. A smaller SIZE in {key}.TRANSFORMS would shorten it."


def _mean(tasks: list[TaskTimes], values: list[float]) -> float:
    """The mean over the steps of the mixture, of a value for each task."""
    weights = [task.weight for task in tasks]
    return statistics.fmean(values, weights if any(weights) else None)

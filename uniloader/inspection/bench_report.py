"""A measurement in words: the table, the stage that limits the run, and the settings that would help."""

import math
from collections.abc import Callable, Iterator

from uniloader.inspection.bench import WORKER_STAGES, Measurement, TaskTimes
from uniloader.inspection.text_table import text_table
from uniloader.utils.errors import printable

_PIXEL_CACHES = ("ResizedCache", "DecodedCache")


def report(measurement: Measurement) -> str:
    workers, stage = measurement.cfg.DATALOADER.NUM_WORKERS, limiting_stage(measurement)
    lines = [
        f"One rank on {measurement.device}, with {workers} worker(s) and {measurement.cores} core(s).",
        "",
        _table(measurement.tasks),
        "",
        *_summary(measurement),
        f"The stage that limits the run: {stage}.",
        *(f"- {advice}" for advice in _advice(measurement, stage)),
        *(
            f"Task {task.name} met {task.substitutes} unreadable sample(s), whose substitutes took time too."
            for task in measurement.tasks
            if task.substitutes
        ),
    ]
    return printable("\n".join(lines))


def limiting_stage(measurement: Measurement) -> str:
    """Workers run beside the training process, which does the transfer and the model's step in turn."""
    workers = measurement.cfg.DATALOADER.NUM_WORKERS
    model = _mean(measurement, lambda task: task.model or 0.0)
    transfer = _mean(measurement, lambda task: task.stages["transfer"])
    stages = {stage: _mean_of_stage(measurement, stage) for stage in WORKER_STAGES}
    if workers == 0:
        stages["transfer"] = transfer
        return "model" if model > sum(stages.values()) else max(stages, key=stages.__getitem__)
    if model + transfer > sum(stages.values()) / workers:
        return "model" if model > transfer else "transfer"
    return max(stages, key=stages.__getitem__)


def _table(tasks: list[TaskTimes]) -> str:
    def row(title: str, value: Callable[[TaskTimes], float], digits: int = 0) -> list[str]:
        return [title, *(f"{value(task):,.{digits}f}" for task in tasks)]

    def stage_row(stage: str) -> list[str]:
        return row(f"  {stage}", lambda task: 1000 * task.stages[stage], 1)

    stages = [s for s in (*WORKER_STAGES, "transfer") if s != "cache" or any(t.stages[s] for t in tasks)]
    rows = [
        ["Task", *(task.name for task in tasks)],
        row("Samples per batch", lambda task: task.samples),
        row("Loader, samples/s", lambda task: task.samples / task.loader),
        ["Milliseconds per batch:", *[""] * len(tasks)],
        *map(stage_row, stages),
    ]
    if tasks[0].model is not None:
        rows.insert(3, row("Model, samples/s", lambda task: task.samples / (task.model or math.inf)))
        rows.append(row("  model step", lambda task: 1000 * (task.model or 0.0), 1))
    return text_table(rows, "<" + ">" * len(tasks))


def _summary(measurement: Measurement) -> Iterator[str]:
    samples = _mean(measurement, lambda task: task.samples)
    loader = samples / _mean(measurement, lambda task: task.loader)
    model = _mean(measurement, lambda task: task.model or 0.0)
    text = f"Mixed by WEIGHT, the loader gives {loader:,.0f} samples/s"
    yield f"{text}, and the model takes {samples / model:,.0f}." if model else f"{text}."


def _advice(measurement: Measurement, stage: str) -> Iterator[str]:
    cfg, workers = measurement.cfg, measurement.cfg.DATALOADER.NUM_WORKERS
    if stage == "model":
        yield "The loader keeps up, so a faster one would gain little."
        if measurement.device == "cuda" and cfg.SOLVER.PRECISION == "float32":
            yield "SOLVER.PRECISION bfloat16 would shorten the model's step."
        elif measurement.device == "cpu":
            yield "A GPU, a smaller MODEL.BACKBONE or a smaller SIZE in TRANSFORMS would shorten its step."
        return
    task = max(measurement.tasks, key=lambda task: task.stages[stage] * (task.weight or 1))
    yield from _advice_on_task(task, stage, cfg.DATALOADER.DECODE == "exact")
    if stage != "transfer":
        spare_cores = max(1, measurement.cores - 1)
        if workers < spare_cores:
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
    if stage == "transfer":
        yield "It also runs Normalize and what follows it. Workers would share a transform listed before."


def _mean_of_stage(measurement: Measurement, stage: str) -> float:
    return _mean(measurement, lambda task: task.stages[stage])


def _mean(measurement: Measurement, value: Callable[[TaskTimes], float]) -> float:
    """Over the steps of the mixture."""
    tasks = measurement.tasks
    weights = [task.weight for task in tasks] if any(task.weight for task in tasks) else [1.0] * len(tasks)
    return sum(weight * value(task) for weight, task in zip(weights, tasks, strict=True)) / sum(weights)

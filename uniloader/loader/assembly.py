"""Putting a task's components together, and checking that they fit."""

import torch

from uniloader.config import CACHES
from uniloader.config.components import build_component, located
from uniloader.config.tasks import require_choice
from uniloader.io.caches.base import MediaCache
from uniloader.io.video.decoding import Decoding
from uniloader.loader.pipeline.device import Buffers, Finisher, split_at_normalize
from uniloader.loader.pipeline.stages import Pipeline
from uniloader.loader.run_setup import TaskSetup
from uniloader.loader.schedule.rows import TaskStream
from uniloader.transforms.needed_size import sizing_for
from uniloader.transforms.temporal import frames_first
from uniloader.utils.errors import ConfigError


def assemble(
    setup: TaskSetup, device: torch.device, buffers: Buffers | None = None
) -> tuple[Pipeline, Finisher]:
    """The workers' part of a batch's way, and the consumer's. The tasks of one stream share `buffers`."""
    decode = require_choice(setup.root_cfg.DATALOADER, "DECODE", ("fast", "exact"))
    if len(setup.dataset) == 0:
        raise ConfigError(f"{setup.data_place}: the dataset has no records. Check its files and options.")
    training = setup.stage == "train"
    with located(setup.cfg.place("TRANSFORMS")):
        early, late = split_at_normalize(frames_first(setup.transforms))
    pipeline = Pipeline(
        setup.name, setup.dataset, setup.task, early, training, decode == "exact" or not training
    )
    pipeline.decoding = Decoding.of(setup.root_cfg, setup.topology.local_rank)
    if (cache := build_cache(setup)) is not None and (training or not cache.changes_pixels):
        pipeline.cache = cache
        # Such a cache has done the exact resize. Done view by view, it would first be undone.
        pipeline.exact = pipeline.exact and not cache.changes_pixels
    with located(setup.cfg.place("TRANSFORMS")):
        return pipeline, Finisher(setup.task, late, device, buffers or Buffers())


def build_cache(setup: TaskSetup) -> MediaCache | None:
    if setup.cfg.CACHE is None:
        return None
    sizing = sizing_for(setup.transforms, exact=setup.root_cfg.DATALOADER.DECODE == "exact")
    return build_component(CACHES, setup.cfg.component("CACHE"), {**setup.context, "sizing": sizing})


def build_stream(setup: TaskSetup, pipeline: Pipeline) -> TaskStream:
    batch_size, ranks, place = setup.batch_size, setup.topology.world_size, setup.cfg.place("BATCH_SIZE")
    if batch_size % ranks:
        raise ConfigError(
            f"{place}: the batch of {batch_size} for task {setup.name} is global, and cannot be divided "
            f"among {ranks} ranks. Use a multiple of {ranks}, such as {batch_size + -batch_size % ranks}."
        )
    if batch_size > (available := len(setup.sampler)):
        raise ConfigError(
            f"{place}: the batch of {batch_size} is larger than the {available} samples in a pass of task "
            f"{setup.name}, whose data has {len(setup.dataset)} records. Lower BATCH_SIZE, or add data."
        )
    return TaskStream(pipeline, setup.sampler, batch_size, setup.topology)

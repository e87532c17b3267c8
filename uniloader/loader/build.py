"""From a config to its loaders."""

from typing import Any, NamedTuple

import torch

from uniloader.config import MIXERS, CfgNode
from uniloader.config.components import Lazy, build_component, located
from uniloader.config.conversion import convert
from uniloader.config.tasks import require_at_least, require_choice
from uniloader.loader.evaluation_loader import EvaluationLoader
from uniloader.loader.meta_loader import MetaLoader
from uniloader.loader.run_setup import TaskSetup
from uniloader.loader.sources.pooled import PooledSource
from uniloader.structures import Mixer
from uniloader.utils import comm
from uniloader.utils.errors import ConfigError, suggest
from uniloader.utils.topology import Topology


class TrainParts(NamedTuple):
    """A training loader and what stands behind it, for the commands that look inside a run."""

    loader: MetaLoader
    source: PooledSource
    mixer: Mixer


def build_train_loader(
    cfg: CfgNode, rank: int | None = None, world_size: int | None = None, device: torch.device | str = "cpu"
) -> MetaLoader:
    """The config's endless stream of (task name, batch), with the batches on `device`.

    `rank` and `world_size` default to those of the process group or, before there is one, the launcher.
    """
    return build_train_parts(cfg, rank, world_size, device).loader


def build_train_parts(
    cfg: CfgNode, rank: int | None, world_size: int | None, device: torch.device | str
) -> TrainParts:
    options, topology = cfg.DATALOADER, _topology(rank, world_size)
    accum_steps = require_at_least(options, "ACCUM_STEPS", 1)
    sync = require_choice(options, "SYNC", ("broadcast", "seed"))
    skip_steps = convert(options.SKIP_STEPS, list[int], options.place("SKIP_STEPS"))
    shared: dict[Any, Any] = {}
    setups = {name: TaskSetup(cfg, name, None, topology, shared) for name in cfg.TASKS}
    setups = {name: setup for name, setup in setups.items() if setup.cfg.TRAIN}
    mixer = _build_mixer(cfg, setups, topology)
    setups = {name: setup for name, setup in setups.items() if name in getattr(mixer, "tasks", setups)}
    if not setups:
        raise ConfigError(
            f"{cfg.place('TASKS')}: nothing to train. Give a task TRAIN data and a WEIGHT above 0."
        )
    assumed_alone = world_size is None and topology.world_size == 1
    source = PooledSource(cfg, setups, topology, torch.device(device), assumed_alone)
    # Ranks that are not the process group's, as under model parallelism, each compute the same choices.
    distributed = sync == "broadcast" and topology.world_size > 1
    if comm.has_process_group() and topology.world_size != comm.get_world_size():
        distributed = False
    loader = MetaLoader(source, accum_steps, distributed, cfg.SEED, mixer=mixer, skip_steps=skip_steps)
    return TrainParts(loader, source, mixer)


def build_test_loader(
    cfg: CfgNode,
    task_name: str,
    split: str,
    rank: int | None = None,
    world_size: int | None = None,
    device: torch.device | str = "cpu",
) -> EvaluationLoader:
    """One pass over this rank's share of the task's test set `split`. It can be iterated again."""
    topology = _topology(rank, world_size)
    assumed_alone = world_size is None and topology.world_size == 1
    return EvaluationLoader(TaskSetup(cfg, task_name, split, topology), torch.device(device), assumed_alone)


def _topology(rank: int | None, world_size: int | None) -> Topology:
    current = comm.current_topology()
    if world_size is None or world_size == current.world_size:
        return Topology(current.rank if rank is None else rank, current.world_size, current.local_size)
    if rank is None and world_size > 1:
        raise ConfigError(f"world_size is {world_size}, which is not the launcher's. Pass the rank as well.")
    return Topology(rank or 0, world_size)


def _build_mixer(cfg: CfgNode, setups: dict[str, TaskSetup], topology: Topology) -> Mixer:
    weights = {name: setup.cfg.WEIGHT for name, setup in setups.items()}
    sizes = Lazy(lambda: {name: len(setups[name].dataset) for name, weight in weights.items() if weight > 0})
    spec = cfg.DATALOADER.component("MIXER")
    context = {"root_cfg": cfg, "topology": topology, "stage": "train"}
    mixer = build_component(MIXERS, spec, {**context, "task_weights": weights, "task_sizes": sizes})
    with located(spec.place("NAME")):
        for task in getattr(mixer, "tasks", ()):
            if task not in setups:
                raise ConfigError(f"there is no task {task} with TRAIN data. {suggest(task, setups)}")
    return mixer

"""A config's datasets, each once, with the tasks that use it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from uniloader.config.tasks import task_configs
from uniloader.engine.startup import all_test_sets
from uniloader.inspection.check.report import Finding
from uniloader.loader.run_setup import RunSetup, TaskSetup
from uniloader.samplers.mixture import MixtureSampler
from uniloader.structures import Dataset
from uniloader.structures.traits import TaskTraits
from uniloader.structures.wrappers import members_of
from uniloader.utils.errors import DataError, WrongPathError


@dataclass(eq=False)
class Source:
    """A dataset of the config at one stage, with the names that it goes by and the tasks that read it."""

    dataset: Dataset
    stage: str
    names: list[str] = field(default_factory=list)
    tasks: dict[str, TaskTraits] = field(default_factory=dict)
    readers: list[tuple[str, float]] = field(default_factory=list)
    """Each task that lists the dataset, as often as it does, with the dataset's share of its samples."""

    @property
    def name(self) -> str:
        """The first of its names."""
        return self.names[0]

    def finding(self, kind: str, message: str, **fields: Any) -> Finding:
        """A finding about this dataset, by default for all its tasks."""
        return Finding(kind=kind, message=message, dataset=self.name, **{"tasks": list(self.tasks), **fields})


def open_sources(run: RunSetup) -> tuple[list[Source], list[Finding]]:
    """Open the test sets and then the training data. Return them, and a finding for each that fails."""
    training = [(name, None) for name, task in task_configs(run.cfg).items() if task.TRAIN]
    sources: dict[Any, Source] = {}
    findings = []
    for name, split in [*all_test_sets(run.cfg), *training]:
        setup = run.task(name, split)
        try:
            parts, task = setup.parts, setup.traits
        except WrongPathError:  # a mistake in the config, not a finding
            raise
        except DataError as error:
            findings.append(Finding(kind="bad_annotations", message=str(error), tasks=[name]))
            continue
        for part, share in zip(parts, _shares(setup), strict=True):
            identity = setup.stage, part.spec, len(part.dataset)
            source = sources.setdefault(identity, Source(part.dataset, setup.stage))
            source.names = list(dict.fromkeys([*source.names, part.name]))
            source.tasks[name] = task
            source.readers.append((name, share))
    return list(sources.values()), findings


def _shares(setup: TaskSetup) -> list[float]:
    """The share of the task's samples that each part of its data provides."""
    sizes = np.array([len(part.dataset) for part in setup.parts])
    members = members_of(setup.dataset)
    if setup.stage != "train" or not isinstance(setup.sampler, MixtureSampler):
        return list(sizes / max(sizes.sum(), 1))
    weights, lengths = np.array(setup.cfg.SAMPLER.WEIGHTS), np.array([len(member) for member in members])
    member_of_part = np.searchsorted(np.cumsum(lengths), np.cumsum(sizes))
    return list(weights[member_of_part] / weights.sum() * sizes / np.maximum(lengths[member_of_part], 1))

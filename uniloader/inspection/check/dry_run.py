"""Building what a run builds, and taking one batch of each task and test set through it."""

import logging
import math
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from uniloader.config import CfgNode
from uniloader.engine.distributed.gradients import GradientComputer
from uniloader.engine.distributed.parallel import current_device
from uniloader.engine.solver import with_run_length
from uniloader.engine.startup import all_test_sets
from uniloader.engine.trainer import DefaultTrainer
from uniloader.evaluation import inference_on_dataset
from uniloader.inspection.check import plan
from uniloader.inspection.check.report import Finding
from uniloader.loader import MetaLoader, build_test_loader
from uniloader.loader.build import build_train_parts, training_tasks
from uniloader.loader.run_setup import RunSetup
from uniloader.loader.schedule.tasks import Schedule
from uniloader.loader.sources.base import BatchRequest
from uniloader.loader.sources.tasks import TaskSource
from uniloader.loader.workers.request import Fault
from uniloader.utils.errors import ConfigError, DataError, ResourceError
from uniloader.utils.topology import Topology

logger = logging.getLogger(__name__)


class DryRun:
    """Tries a config as its run's first rank. `cfg` must have a scratch OUTPUT_DIR, and skip bad samples."""

    def __init__(self, cfg: CfgNode, with_model: bool, ranks_per_machine: int, machines: int) -> None:
        self.findings: list[Finding] = []
        self.plan: dict[str, Any] = {}
        self._cfg, self._with_model = cfg, with_model
        self._ranks_per_machine, self._ranks = ranks_per_machine, ranks_per_machine * machines
        self._model: Any = None

    def run(self) -> None:
        """Fill in `findings` and `plan`."""
        cfg = self._cfg
        if training_tasks(RunSetup(cfg, Topology(0, self._ranks)))[0]:
            self._train()
        elif self._with_model:
            self._model = DefaultTrainer.build_parallel_model(cfg)
        for task, split in all_test_sets(cfg):
            self._evaluate(task, split)
        if self.plan:
            self.plan["memory"]["process"] = plan.peak_memory()

    def _train(self) -> None:
        cfg = self._cfg
        try:
            loader, source, mixer = build_train_parts(cfg, 0, self._ranks, current_device())
        except DataError as error:
            self.findings.append(Finding(kind="no_batch", message=str(error), tasks=[]))
            return
        with loader:
            if self._with_model:
                self._model = _model_of_a_trainer(cfg, loader)
            sizes = [self._train_on_one_batch(source, task) for task in source.tasks]
            steps = with_run_length(cfg, loader).SOLVER.MAX_ITER
            rows = {name: stream.schedule for name, stream in source.streams.items()}
            self.plan = plan.shares(steps, Schedule(mixer, cfg.SEED, loader.accum_steps), rows)
            self.plan["ranks"] = self._ranks
            self.plan["memory"] = plan.memory(
                source.pool.options, max(sizes), self._ranks_per_machine, self._model
            )

    def _train_on_one_batch(self, source: TaskSource, task: str) -> int:
        """Returns the bytes that the batch takes on its way from a worker."""
        try:
            host = source.pool.fetch(BatchRequest(task, 0, self._cfg.SEED))
        except DataError as error:
            self.findings.append(Finding(kind="no_batch", message=str(error), tasks=[task]))
            return 0
        self._note_faults(task, host.faults)
        size = len(pickle.dumps(host.batch)) + sum(math.prod(s.pixels.shape) for s in host.stacks.values())
        batch, device = source.device_stages[task](host), current_device()
        if self._model is not None:
            with self._model_errors(task, "a training batch"):
                scaler = torch.amp.GradScaler(device.type, enabled=False)
                losses = GradientComputer(self._model.train(), device, torch.float32, scaler)(
                    task, [batch], 1.0
                )
                if not all(map(math.isfinite, losses.values())):
                    message = (
                        f"the losses of the first batch are {losses}. Look at it with `uniloader preview`."
                    )
                    self.findings.append(Finding(kind="model", message=message, tasks=[task]))
        return size

    def _evaluate(self, task: str, split: str) -> None:
        evaluator = DefaultTrainer.build_evaluator(self._cfg, task, split)
        try:
            with build_test_loader(self._cfg, task, split, 0, self._ranks, current_device()) as loader:
                batch = next(iter(loader), None)
        except DataError as error:
            self.findings.append(Finding(kind="no_batch", message=str(error), tasks=[task]))
            return
        self._note_faults(task, loader.skipped)
        if self._model is not None and batch is not None:
            with self._model_errors(task, f"a batch of the test set {split}"):
                inference_on_dataset(self._model, _OneBatch(task, batch), _Unscored(evaluator))

    def _note_faults(self, task: str, faults: Sequence[Fault]) -> None:
        for fault in dict.fromkeys(faults):
            self.findings.append(Finding(kind="bad_sample", message=fault.error, tasks=[task], key=fault.key))

    @contextmanager
    def _model_errors(self, task: str, what: str) -> Iterator[None]:
        try:
            yield
        except (ConfigError, ResourceError):
            raise
        except Exception as error:  # the other tasks and the data are still worth checking
            logger.exception("The model fails on %s of the task %s.", what, task)
            self.findings.append(
                Finding(kind="model", message=f"it fails on {what}: {error!r}", tasks=[task])
            )


def _model_of_a_trainer(cfg: CfgNode, loader: MetaLoader) -> torch.nn.Module:
    """Building a whole trainer also checks the solver's keys, the hooks' and `MODEL.WEIGHTS`."""

    class Trainer(DefaultTrainer):
        @classmethod
        def build_train_loader(cls, cfg: CfgNode) -> MetaLoader:
            return loader

        @classmethod
        def build_test_loader(cls, cfg: CfgNode, task_name: str, split: str) -> None:
            """They are opened later, where a failure of one does not end the check."""

        def build_writers(self) -> list[Any]:
            return []

    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=False)
    return trainer.model


class _OneBatch(list[Any]):
    def __init__(self, task_name: str, batch: Any) -> None:
        super().__init__([batch])
        self.task_name = task_name


class _Unscored:
    """An evaluator that takes the model's outputs, but is not asked to score a test set from one batch."""

    def __init__(self, evaluator: Any) -> None:
        self.reset, self.process = evaluator.reset, evaluator.process

    def evaluate(self) -> None:
        return None

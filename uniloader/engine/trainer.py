"""`DefaultTrainer`: everything from a config, with a method to override for each part."""

import logging
import math
import time
from typing import Any

import torch

from uniloader.config import EVALUATORS, CfgNode
from uniloader.config.components import located
from uniloader.config.tasks import require_at_least, require_choice, task_config
from uniloader.engine import hooks, solver
from uniloader.engine.checkpoint.checkpointer import Checkpointer
from uniloader.engine.checkpoint.rank_state import LoaderState, ModelRandomState
from uniloader.engine.distributed.gradients import GradientComputer
from uniloader.engine.distributed.parallel import current_device, parallelize
from uniloader.engine.distributed.preemption import Preempted, deferring_stop_signals
from uniloader.engine.distributed.random_state import seed_all
from uniloader.engine.distributed.watchdog import StallWatchdog
from uniloader.engine.reporting.history import HistoryWriter
from uniloader.engine.reporting.terminal import ProgressBar, Results, show_results
from uniloader.engine.reporting.writers import EventWriter, JSONWriter, LogWriter, TensorboardWriter
from uniloader.engine.scoring import Evaluators, all_test_sets, score_test_sets
from uniloader.engine.solver import with_run_length
from uniloader.engine.startup import output_dir, save_vocabulary, task_folder_name
from uniloader.engine.train_loop import HookBase, TrainerBase
from uniloader.loader import MetaLoader, build_test_loader, build_train_loader, move_to_device
from uniloader.loader.run_setup import TaskSetup
from uniloader.modeling import build_model
from uniloader.structures import Evaluator
from uniloader.utils import comm, paths
from uniloader.utils.errors import ConfigError, suggest

logger = logging.getLogger(__name__)

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class DefaultTrainer(TrainerBase):
    """Trains one model on a config's tasks, with checkpoints, evaluation and logs.

    It assumes one optimiser, and a model that keeps the `Model` contract. Every test set is opened here, so
    that a mistake in one shows before the first step.
    """

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        dtype = PRECISIONS[require_choice(cfg.SOLVER, "PRECISION", PRECISIONS)]
        for key in ("MAX_ITER", "CLIP_GRAD_NORM", "CHECKPOINT_PERIOD", "KEEP_CHECKPOINTS"):
            require_at_least(cfg.SOLVER, key, 0)
        output_dir(cfg).mkdir(parents=True, exist_ok=True)
        self.device = current_device()
        self.data_loader = self.build_train_loader(cfg)
        self.cfg = cfg = with_run_length(cfg, self.data_loader)
        for task, split in all_test_sets(cfg):
            self.build_test_loader(cfg, task, split)
        self._evaluators = {f"{t}/{s}": self.build_evaluator(cfg, t, s) for t, s in all_test_sets(cfg)}
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.results: Results = {}
        self.model = self.build_parallel_model(cfg)
        self.optimizer = self.build_optimizer(cfg, self.model)
        self.scheduler = self.build_lr_scheduler(cfg, self.optimizer)
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)
        self._gradients = GradientComputer(self.model, self.device, dtype, self._scaler)
        self._loss_weights = {name: task_config(cfg, name).LOSS_WEIGHT for name in cfg.TASKS}
        random_state = ModelRandomState(cfg.SEED, self.data_loader)
        random_state.reseed()
        self.checkpointer = Checkpointer(
            self.model,
            str(output_dir(cfg)),
            optimizer=self.optimizer,
            tasks=cfg.TASKS,
            scheduler=self.scheduler,
            loader=LoaderState(self.data_loader),
            random=random_state,
            hooks=self,
            **({"scaler": self._scaler} if self._scaler.is_enabled() else {}),
        )
        self.register_hooks(self.build_hooks())

    @classmethod
    def build_model(cls, cfg: CfgNode) -> torch.nn.Module:
        return build_model(cfg)

    @classmethod
    def build_parallel_model(cls, cfg: CfgNode) -> torch.nn.Module:
        """`build_model`, with the same first weights on any number of ranks, ready for them all."""
        seed_all(cfg.SEED, "model")
        return parallelize(cfg, cls.build_model(cfg))

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: torch.nn.Module) -> torch.optim.Optimizer:
        return solver.build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
        return solver.build_lr_scheduler(cfg, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> MetaLoader:
        return build_train_loader(cfg, device=current_device())

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, task_name: str, split: str) -> Any:
        return build_test_loader(cfg, task_name, split, device=current_device())

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, task_name: str, split: str) -> Evaluator:
        folder = output_dir(cfg) / "predictions" / task_folder_name(task_name) / task_folder_name(split)
        setup = TaskSetup(cfg, task_name, split, comm.current_topology())
        return setup.build_from_key(EVALUATORS, "EVALUATOR", output_dir=str(folder))

    def build_hooks(self) -> list[HookBase | None]:
        solver_cfg, is_main = self.cfg.SOLVER, comm.is_main_process()
        return [
            StallWatchdog(self.cfg.DATALOADER.SAMPLE_TIMEOUT),
            hooks.StopOnSignal(),
            HistoryWriter(),
            hooks.IterationTimer(),
            hooks.LRScheduler(),
            ProgressBar(list(self.cfg.TASKS)) if is_main else None,
            hooks.PeriodicCheckpointer(
                self.checkpointer, solver_cfg.CHECKPOINT_PERIOD, solver_cfg.KEEP_CHECKPOINTS
            ),
            hooks.EvalHook(require_at_least(self.cfg.TEST, "EVAL_PERIOD", 0), self._evaluate),
            self._best_checkpointer(),
            hooks.MixtureReport(),
            hooks.PeriodicWriter(self.build_writers()) if is_main else None,
        ]

    def build_writers(self) -> list[EventWriter]:
        writers = [
            LogWriter(list(self.cfg.TASKS), self.max_iter),
            JSONWriter(output_dir(self.cfg) / "metrics.json"),
        ]
        return [*writers, TensorboardWriter(output_dir(self.cfg))] if self.cfg.TENSORBOARD else writers

    def resume_or_load(self, resume: bool = True) -> None:
        """Go on from the last checkpoint, if asked and if there is one. Else load only `MODEL.WEIGHTS`."""
        if comm.broadcast(resume and self.checkpointer.has_checkpoint()):
            rest = self.checkpointer.load(comm.broadcast(self.checkpointer.get_checkpoint_file()))
            self.start_iter = rest["iteration"] + 1
            logger.info("Resuming at step %d", self.start_iter)
        elif self.cfg.MODEL.get("WEIGHTS"):
            with located(self.cfg.MODEL.place("WEIGHTS")):
                self.checkpointer.load(paths.absolute(self.cfg.MODEL.WEIGHTS), checkpointables=[])

    def train(self) -> Results:  # type: ignore[override]
        """Run to `max_iter` and return the last results. A stop signal saves, then raises `SystemExit`."""
        if comm.is_main_process():
            for task, dataset in self.data_loader.datasets.items():
                save_vocabulary(self.cfg, task, dataset)
        self._steps_done = self.start_iter
        self.model.train()
        with self.data_loader, deferring_stop_signals():
            try:
                super().train(self.start_iter, self.max_iter)
            except Preempted:
                if self.start_iter < self._steps_done < self.max_iter:
                    self.checkpointer.save_step(self._steps_done - 1, self.cfg.SOLVER.KEEP_CHECKPOINTS)
                logger.info("Stopped by a signal after %d steps. Go on with --resume.", self._steps_done)
                raise
        if comm.is_main_process():
            show_results(self.results)
        return self.results

    def call_hooks(self, moment: str) -> None:
        if moment == "after_step":
            self._steps_done = self.iter + 1
        super().call_hooks(moment)

    def run_step(self) -> None:
        if self.data_loader.step > self.iter:
            logger.info("Step %d is skipped.", self.iter)
            return
        started = time.perf_counter()
        tasks, batches = zip(
            *(next(self.data_loader) for _ in range(self.data_loader.accum_steps)), strict=True
        )
        task, batches = (
            tasks[0],
            batches if self.device.type == "cpu" else move_to_device(batches, self.device),
        )
        self.storage.put_scalar("data_time", time.perf_counter() - started)
        # None, not zero: an optimiser leaves alone the heads that have no gradient.
        self.optimizer.zero_grad(set_to_none=True)
        losses = self._gradients(task, batches, self._loss_weights.get(task, 1.0))
        total = sum(losses.values())
        # Under float16 an overflow lowers the scale, from 65536 down. Without a scaler the scale is 1.
        if not math.isfinite(total) and self._scaler.get_scale() <= 1:
            raise FloatingPointError(f"At step {self.iter} the losses of the task {task} are {losses}.")
        self._scaler.unscale_(self.optimizer)
        self.call_hooks("after_backward")
        if self.cfg.SOLVER.CLIP_GRAD_NORM > 0:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.cfg.SOLVER.CLIP_GRAD_NORM)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.data_loader.report_loss(self.iter, task, total)
        self.storage.put_scalar("total_loss", total)
        for name, value in {**losses, "total_loss": total}.items():
            self.storage.put_scalar(f"{task}/{name}", value)

    @classmethod
    def test(cls, cfg: CfgNode, model: Any, evaluators: Evaluators = None) -> Results:
        """Score every test set, and write `results.json`. Every rank gets {task: {split: {metric: value}}}.

        `evaluators`, by "task/split" or one for each test set in order, take the place of the config's.
        """
        return score_test_sets(cfg, model, evaluators, cls.build_test_loader, cls.build_evaluator)

    def _evaluate(self) -> Results:
        self.results = self.test(self.cfg, self.model, self._evaluators)
        return self.results

    def _best_checkpointer(self) -> HookBase | None:
        test = self.cfg.TEST
        if not test.BEST_METRIC:
            return None
        known = [f"{task}/{split}" for task, split in all_test_sets(self.cfg)]
        if not test.BEST_METRIC.startswith(tuple(f"{name}/" for name in known)):
            hint = suggest(test.BEST_METRIC.rpartition("/")[0], known)
            raise ConfigError(
                f"{test.place('BEST_METRIC')}: write task/split/metric, with a known test set. {hint}"
            )
        mode = require_choice(test, "BEST_MODE", ("max", "min"))
        return hooks.BestCheckpointer(self.checkpointer, test.BEST_METRIC, mode)

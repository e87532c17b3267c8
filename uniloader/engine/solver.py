"""The optimiser and its learning-rate schedule."""

import difflib
import inspect
import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from fvcore.common import param_scheduler

from uniloader.config import CfgNode
from uniloader.config.conversion import convert
from uniloader.config.tasks import require_at_least, require_choice
from uniloader.engine.distributed.parallel import unwrapped
from uniloader.utils.errors import ConfigError, suggest

logger = logging.getLogger(__name__)


def build_optimizer(cfg: CfgNode, model: torch.nn.Module) -> torch.optim.Optimizer:
    """`SOLVER.OPTIMIZER` over the trainable parameters. Biases and norms get no weight decay."""
    solver = cfg.SOLVER
    known = {
        n: c for n, c in vars(torch.optim).items() if inspect.isclass(c) and c is not torch.optim.Optimizer
    }
    kind: Any = known[require_choice(solver, "OPTIMIZER", known)]
    base_rate, decay = require_at_least(solver, "BASE_LR", 0), require_at_least(solver, "WEIGHT_DECAY", 0)
    parameters = dict(unwrapped(model).named_parameters())
    factors = _rate_factors(solver, list(parameters))
    groups = defaultdict(list)
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            prefix = max((p for p in factors if f"{name}.".startswith(f"{p}.")), key=len, default="")
            groups[base_rate * factors.get(prefix, 1.0), decay if parameter.ndim > 1 else 0.0].append(
                parameter
            )
    if not groups:
        raise ConfigError("MODEL: it has no trainable parameter. Unfreeze a part of it.")
    options = {"momentum": solver.MOMENTUM} if "momentum" in inspect.signature(kind).parameters else {}
    return kind(
        [{"params": p, "lr": rate, "weight_decay": wd} for (rate, wd), p in groups.items()], **options
    )


def _rate_factors(solver: CfgNode, names: list[str]) -> dict[str, float]:
    def flat(tree: Mapping[str, Any], prefix: str) -> dict[str, Any]:  # an override's dots make a tree
        parts = (
            flat(v, f"{prefix}{k}.") if isinstance(v, Mapping) else {prefix + k: v} for k, v in tree.items()
        )
        return {key: value for part in parts for key, value in part.items()}

    factors = convert(flat(solver.LR_FACTORS, ""), dict[str, float], solver.place("LR_FACTORS"))
    modules = {".".join(name.split(".")[:depth]) for name in names for depth in range(1, name.count(".") + 2)}
    for prefix in factors:
        if _is_head_of_absent_task(prefix, modules):  # so that `TASKS.name null` is all it takes to drop one
            logger.warning("%s: %s is unused, as there is no such task.", solver.place("LR_FACTORS"), prefix)
        elif prefix not in modules:
            hint = suggest(prefix, (m for m in modules if m.count(".") == prefix.count(".")))
            raise ConfigError(f"{solver.place('LR_FACTORS')}: the model has no {prefix}. {hint}")
    return factors


def _is_head_of_absent_task(prefix: str, modules: set[str]) -> bool:
    """A name that is near a present task's counts as a typo instead."""
    tasks = [module.split(".")[1] for module in modules if module.startswith("heads.")]
    return prefix.startswith("heads.") and not difflib.get_close_matches(prefix.split(".")[1], tasks)


class WarmupAndDecay(torch.optim.lr_scheduler.LRScheduler):
    """A function of the step and the config, so that a resume may change the rate or the run's length."""

    def __init__(self, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> None:
        solver = cfg.SOLVER
        self._warmup, self._max_iter = require_at_least(solver, "WARMUP_ITERS", 0), max(1, solver.MAX_ITER)
        self._milestones = convert(solver.STEPS, list[int], solver.place("STEPS"))
        decays = {
            "cosine": param_scheduler.CosineParamScheduler(1, 0),
            "linear": param_scheduler.LinearParamScheduler(1, 0),
            "constant": param_scheduler.ConstantParamScheduler(1),
            "multistep": param_scheduler.ConstantParamScheduler(1),
        }
        self._decay = decays[require_choice(solver, "LR_SCHEDULE", decays)]
        if self._milestones and solver.LR_SCHEDULE != "multistep":
            raise ConfigError(
                f"{solver.place('STEPS')}: these take effect only with LR_SCHEDULE multistep. Set it."
            )
        self._gamma = solver.GAMMA
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step = self.last_epoch
        factor = self._decay(min(step, self._max_iter - 1) / self._max_iter)
        factor *= min(1.0, (step + 1) / (self._warmup + 1))
        factor *= self._gamma ** sum(step >= milestone for milestone in self._milestones)
        return [rate * factor for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

"""Saving and resuming a run."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from fvcore.common.checkpoint import Checkpointer as FvcoreCheckpointer

from uniloader.engine.checkpoint.files import (
    FILE_SUFFIX,
    FOLDER_SUFFIX,
    on_main_rank,
    read_checkpoint,
    remove,
    write_checkpoint,
)
from uniloader.engine.distributed.parallel import is_sharded
from uniloader.utils.atomic import PARTIAL_SUFFIX, write_text
from uniloader.utils.errors import ConfigError

logger = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1
_NUMBERED = re.compile(rf"model_(\d+)({FILE_SUFFIX}|{FOLDER_SUFFIX})")


class Checkpointer(FvcoreCheckpointer):
    """fvcore's checkpointer, made atomic, and strict when it resumes. Call its methods on every rank.

    `tasks` are the run's task names. Only where they have changed may a resume find weights missing or spare.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        save_dir: str = "",
        *,
        optimizer: torch.optim.Optimizer | None = None,
        tasks: Collection[str] = (),
        **checkpointables: Any,
    ) -> None:
        super().__init__(model, str(save_dir), **checkpointables)
        self._optimizer, self._tasks = optimizer, sorted(tasks)

    def save(self, name: str, tag_as_last: bool = True, **extra: Any) -> None:
        content = {"version": CHECKPOINT_VERSION, "tasks": self._tasks, "model": self.model.state_dict()}
        if self._optimizer is not None:
            states = self._optimizer.state
            content["optimizer"] = {n: states[p] for n, p in self.model.named_parameters() if p in states}
            content["optimizer_kind"] = type(self._optimizer).__name__
            content["learning_rates"] = [group["lr"] for group in self._optimizer.param_groups]
        content.update({key: part.state_dict() for key, part in self.checkpointables.items()}, **extra)
        path = Path(self.save_dir, name + (FOLDER_SUFFIX if is_sharded(self.model) else FILE_SUFFIX))
        on_main_rank(path, self._remove_leftovers)
        write_checkpoint(path, content)
        if tag_as_last:
            on_main_rank(path, lambda: self.tag_last_checkpoint(path.name))
        logger.info("Saved %s", path, extra={"is_progress": True})

    def save_step(self, step: int, max_to_keep: int = 0) -> None:
        """Save after `step`, then prune. The folder says what there is, so earlier runs' files count too."""
        self.save(f"model_{step:07d}", iteration=step)

        def prune() -> None:
            for path in [path for number, path in self._numbered() if number <= step][:-max_to_keep]:
                remove(path)

        if max_to_keep > 0:
            on_main_rank(Path(self.save_dir), prune)

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        """Load the weights, and all else unless `checkpointables` names the parts. Returns what is left."""
        if not path:
            return {}
        logger.info("Loading %s", path)
        content = read_checkpoint(Path(path), self.model.state_dict())
        version, resuming = content.get("version"), checkpointables is None
        if "tasks" in content and isinstance(version, int) and version > CHECKPOINT_VERSION:
            raise ConfigError(f"{path} has the later version {version}. Upgrade uniloader.")
        self._load_weights(content.pop("model"), path, resuming, content.get("tasks") == self._tasks)
        if self._optimizer is not None and "optimizer_kind" in content and resuming:
            self._load_optimizer(self._optimizer, content, path)
        for key in self.checkpointables if checkpointables is None else checkpointables:
            if key in content:
                self.checkpointables[key].load_state_dict(content.pop(key))
        return content

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        write_text(Path(self.save_dir, "last_checkpoint"), last_filename_basename)

    def get_checkpoint_file(self) -> str:
        tagged = super().get_checkpoint_file()
        if not tagged or Path(tagged).exists() or not self._numbered():
            return tagged
        logger.warning("%s is gone, so the run goes on from the newest numbered checkpoint.", tagged)
        return str(self._numbered()[-1][1])

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = ((_NUMBERED.fullmatch(path.name), path) for path in Path(self.save_dir).iterdir())
        return sorted((int(match[1]), path) for match, path in matches if match)

    def _remove_leftovers(self) -> None:
        for left_by_a_kill in Path(self.save_dir).glob(f".model_*{PARTIAL_SUFFIX}"):
            remove(left_by_a_kill)

    def _load_weights(self, saved: dict[str, Any], path: str, resuming: bool, same_tasks: bool) -> None:
        current = self.model.state_dict()
        misfits = [
            n
            for n in saved
            if n in current and getattr(saved[n], "shape", ()) != getattr(current[n], "shape", ())
        ]
        problems = {
            "have other shapes": misfits,
            "are missing": [name for name in current if name not in saved],
            "are not in the model": [name for name in saved if name not in current],
        }
        fitting = {name: value for name, value in saved.items() if name in current and name not in misfits}
        for problem, names in problems.items():
            report = f"{path}: {len(names)} weights {problem}, such as {names[0] if names else ''}"
            if names and (not fitting or (resuming and (same_tasks or names is misfits))):
                raise ConfigError(
                    f"{report}. Use the MODEL that it was saved with. To start a new run from the part that "
                    "fits, give it as MODEL.WEIGHTS, with another OUTPUT_DIR."
                )
            if names:
                logger.warning("%s; these are passed over.", report)
        self.model.load_state_dict(fitting, strict=False)

    def _load_optimizer(
        self, optimizer: torch.optim.Optimizer, content: Mapping[str, Any], path: str
    ) -> None:
        if content["optimizer_kind"] != type(optimizer).__name__:
            raise ConfigError(
                f"{path} was trained with {content['optimizer_kind']}. Set SOLVER.OPTIMIZER to that."
            )
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        in_order = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
        state = {
            i: content["optimizer"][name] for i, name in enumerate(in_order) if name in content["optimizer"]
        }
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
        if len(content["learning_rates"]) == len(optimizer.param_groups):  # some schedulers build on the last
            for group, rate in zip(optimizer.param_groups, content["learning_rates"], strict=True):
                group["lr"] = rate

"""Where a run's scalars go."""

import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from uniloader.engine.reporting.events import get_event_storage
from uniloader.utils.errors import ConfigError

logger = logging.getLogger(__name__)


class EventWriter:
    """`write` is called every few steps on rank 0, and reads `get_event_storage()`."""

    def write(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Called once, after training."""


class _NewScalars:
    """Hands out each scalar once, until it is put again."""

    def __init__(self) -> None:
        self._steps: dict[str, int] = {}

    def __call__(self) -> dict[str, float]:
        latest = get_event_storage().latest_with_smoothing_hint()
        new = {name: value for name, (value, step) in latest.items() if step != self._steps.get(name)}
        self._steps = {name: step for name, (_, step) in latest.items()}
        return new


class JSONWriter(EventWriter):
    """Appends a JSON line with `iteration` and the new scalars."""

    def __init__(self, json_file: str | Path) -> None:
        self._path, self._new_scalars = Path(json_file), _NewScalars()

    def write(self) -> None:
        if scalars := self._new_scalars():
            finite = {name: value if math.isfinite(value) else None for name, value in scalars.items()}
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(json.dumps({"iteration": get_event_storage().iter, **finite}) + "\n")


class TensorboardWriter(EventWriter):
    """Writes event files for TensorBoard."""

    def __init__(self, log_dir: str | Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ConfigError(
                "TENSORBOARD needs the package tensorboard. Run `pip install tensorboard`."
            ) from error
        self._writer, self._new_scalars = SummaryWriter(str(log_dir)), _NewScalars()

    def write(self) -> None:
        for name, value in self._new_scalars().items():
            self._writer.add_scalar(name, value, get_event_storage().iter)

    def close(self) -> None:
        self._writer.close()


class LogWriter(EventWriter):
    """Logs a plain line: the times, and each task's loss, share and passes."""

    def __init__(self, tasks: Sequence[str], max_iter: int) -> None:
        self._tasks, self._max_iter, self._logged = tasks, max_iter, -1

    def write(self) -> None:
        storage = get_event_storage()
        scalars = {name: value for name, (value, _) in storage.latest_with_smoothing_hint().items()}
        if storage.iter == self._logged or not {"lr", "time", "data_time"} <= set(scalars):
            return
        self._logged = storage.iter
        parts = [
            f"step {storage.iter + 1}/{self._max_iter}",
            f"{scalars['time']:.3f} s per step, {scalars['data_time']:.3f} s waiting for data",
            f"lr {scalars['lr']:.2e}",
            *filter(None, (_task_in_words(task, scalars) for task in self._tasks)),
        ]
        logger.info(" | ".join(parts), extra={"is_progress": True})


def _task_in_words(task: str, scalars: dict[str, float]) -> str:
    formats = {
        "total_loss": "loss {:.4g}",
        "delivered_share": "share {:.1%}",
        "asked_share": "asked {:.1%}",
        "passes": "passes {:.2f}",
    }
    known = [
        text.format(scalars[f"{task}/{name}"])
        for name, text in formats.items()
        if f"{task}/{name}" in scalars
    ]
    return f"{task}: {', '.join(known)}" if known else ""

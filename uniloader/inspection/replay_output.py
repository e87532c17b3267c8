"""A replayed step as a page, or as a file of tensors."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from uniloader.inspection.page.batches import batch_view
from uniloader.inspection.page.markup import Section, document, notices, tag
from uniloader.inspection.page.plots import line_plot
from uniloader.inspection.replay import Replay
from uniloader.inspection.run_folder import losses

logger = logging.getLogger(__name__)

_TENSORS_VERSION = 1


def replay_page(replay: Replay) -> str:
    """Return the HTML page of a replayed step: the run's losses, then each rank's batches."""
    sections = []
    for rank, batches in replay.batches.items():
        views = [
            batch_view(rebuilt, f"Batch {number} of {len(batches)}" if len(batches) > 1 else "Batch")
            for number, rebuilt in enumerate(batches, 1)
        ]
        sections.append(Section(f"Rank {rank}", f"task {replay.task}", views))
    curves = losses(replay.run)
    plot = line_plot("Logged loss", curves, marked_step=replay.step) if curves else None
    lead = [tag("p", replay.summary), notices(replay.notes), tag("div", plot, class_="plots")]
    return document(f"Replay of step {replay.step}", str(replay.run), lead, sections)


def save_tensors(replay: Replay, path: Path) -> None:
    """Write a replayed step to `path`, in a form that `torch.load(path, weights_only=True)` can read."""
    ranks = {
        rank: [
            {
                "batch": rebuilt.batch,
                "samples": [rebuilt.provenance(row) for row in range(len(rebuilt.items))],
                "faults": [fault._asdict() for fault in rebuilt.faults],
            }
            for rebuilt in batches
        ]
        for rank, batches in replay.batches.items()
    }
    content = {
        "version": _TENSORS_VERSION,
        "step": replay.step,
        "attempt": replay.attempt.number,
        "task": replay.task,
        "verified": replay.verified,
        "ranks": ranks,
    }
    foreign: set[str] = set()
    with open(path, "wb") as file:
        torch.save(_loadable(content, foreign), file)
    if foreign:
        logger.warning(
            "Objects of %s are saved as their repr, as loading them would run code.", sorted(foreign)
        )


def _loadable(value: Any, foreign: set[str]) -> Any:
    if isinstance(value, torch.Tensor):
        return value.as_subclass(torch.Tensor)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(np.array(value))
    if isinstance(value, np.ndarray | np.generic):
        return _loadable(value.tolist(), foreign)
    if isinstance(value, Mapping):
        return {_loadable(key, foreign): _loadable(item, foreign) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_loadable(item, foreign) for item in value)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    foreign.add(type(value).__name__)
    return repr(value)

"""What a run will do and need: its shares, its passes and its memory."""

import multiprocessing
import re
import resource
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uniloader.loader.schedule.rows import RowSchedule
from uniloader.loader.schedule.tasks import Schedule
from uniloader.loader.workers.pool import REQUESTS_PER_WORKER, PoolOptions
from uniloader.loader.workers.shared_memory import shared_folder, with_headroom


def shares(steps: int, schedule: Schedule, rows: Mapping[str, RowSchedule]) -> dict[str, Any]:
    """Each task's part in a run of so many steps. A mixer that follows the losses gives its first shares."""
    batches: dict[str, int] = {}
    if steps > 0:
        schedule.decide(steps)
        batches = schedule.segment_at(steps - 1).batches_before(steps, schedule.seed)
    tasks = {
        name: {
            "share": batches.get(name, 0) / (sum(batches.values()) or 1),
            "steps": batches.get(name, 0) // schedule.accum_steps,
            "batch_size": own.batch_size,
            "samples": batches.get(name, 0) * own.batch_size,
            "passes": batches.get(name, 0) / own.batches_per_pass,
        }
        for name, own in rows.items()
    }
    return {"steps": steps, "follows_losses": bool(schedule.mixer.observe), "tasks": tasks}


def memory(options: PoolOptions, batch_bytes: int, ranks_per_machine: int, model: Any) -> dict[str, Any]:
    """Estimate the bytes that a rank needs, by kind. Call it while the loader's workers are alive."""
    workers = options.workers
    slot = with_headroom(batch_bytes)
    affordable = max(1, options.max_bytes // max(slot, 1))
    return {
        "ranks_per_machine": ranks_per_machine,
        "batch": batch_bytes,
        "shared": slot * min(workers * REQUESTS_PER_WORKER, affordable),
        "shared_folder": shared_folder(),
        "shared_free": shutil.disk_usage(shared_folder()).free,
        "workers": workers * max(map(_private_memory, multiprocessing.active_children()), default=0),
        "weights": None if model is None else sum(parameter.nbytes for parameter in model.parameters()),
    }


def peak_memory() -> int:
    """The most bytes that this process has had in memory."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _private_memory(process: Any) -> int:
    """What a worker does not share with its parent. Only Linux tells; elsewhere it counts as the parent."""
    rollup = Path(f"/proc/{process.pid}/smaps_rollup")
    if not rollup.exists():
        return peak_memory()
    return 1024 * sum(map(int, re.findall(r"^Private_\w+: +(\d+) kB", rollup.read_text(), re.MULTILINE)))

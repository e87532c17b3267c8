"""Whether `LANES` would spare the ranks of a run much of their reading."""

import math
from dataclasses import dataclass

from uniloader.datasets.base import spread_indices
from uniloader.datasets.shards.groups import GroupCell
from uniloader.io.images.media import each_image, media_of
from uniloader.loader.schedule.rows import RowSchedule
from uniloader.loader.sources.tasks import TaskStream
from uniloader.loader.workers.pool import WorkerPool
from uniloader.loader.workers.request import Request, Skip
from uniloader.samplers.orders import Shards
from uniloader.structures import Dataset

_WORTHWHILE = 1.5
_RECORDS_PROBED = 16


def advice_on_lanes(stream: TaskStream, pool: WorkerPool) -> str | None:
    """Return a sentence that advises `LANES` for a task that the `pool` serves, if that would help."""
    schedule, read = stream.schedule, stream.pipeline.read
    name, ranks, lanes = schedule.task_name, schedule.topology.world_size, schedule.sampler.lane_count
    if (
        lanes is None
        or not schedule.sampler.is_built_in  # a subclass may have another order, or no such option
        or lanes % ranks == 0
        or not (schedule.sampler.shards_per_lane and read.task.uses_pixels)
    ):
        return None
    now, then = (_read_per_used(schedule, read.dataset.component, count) for count in (lanes, ranks))
    if now < _WORTHWHILE * then or not pool.fetch(_HasGroupsRequest(name)):
        return None
    return (
        f"Each of {ranks} ranks reads about {now:.1f} times the bytes that it uses for {name}, as they share "
        f"row groups. TASKS.{name}.SAMPLER.LANES {ranks} would bring that to {then:.1f}, in another order."
    )


def _read_per_used(schedule: RowSchedule, dataset: Dataset, lanes: int) -> float:
    """Estimate how many ranks read a shard in one pass."""
    ranks, shards = schedule.topology.world_size, len(Shards(dataset))
    in_a_lane = (lanes + ranks - math.gcd(lanes, ranks)) / lanes
    slices_in_a_window = schedule.sampler.shards_per_lane / shards * schedule.batches_per_pass * ranks
    in_reach = min(ranks, min(in_a_lane, 1 + slices_in_a_window) * (1 + (lanes - 1) / shards))
    return in_reach * (1 - (1 - 1 / in_reach) ** (len(dataset) / shards))  # few rows reach only some of them


@dataclass(frozen=True)
class _HasGroupsRequest(Request[bool]):
    """Asks whether images are read a group at a time. Those in a tar, or in files, are read singly."""

    def run(self, handler: TaskStream, skip: Skip) -> bool:
        read = handler.pipeline.read
        items = read.at(spread_indices(len(read.dataset.component), _RECORDS_PROBED), skip)
        media = each_image([media_of(item.record) for item in items if item.fault is None])
        return any(isinstance(image, GroupCell) for image in media)

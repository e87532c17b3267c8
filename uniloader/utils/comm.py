"""Communication among ranks. Every function is also valid in a lone process."""

import os
import weakref
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from uniloader.utils.topology import Topology, launcher_topology

__all__ = [
    "all_gather",
    "broadcast",
    "gather",
    "get_local_rank",
    "get_local_size",
    "get_rank",
    "get_world_size",
    "is_main_process",
    "reduce_loss_dict",
    "synchronize",
]

T = TypeVar("T")

_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def has_process_group() -> bool:
    """Return whether torch's default process group exists."""
    return dist.is_available() and dist.is_initialized()


def get_world_size() -> int:
    """Return the number of ranks in the process group, or 1 without one."""
    return dist.get_world_size() if has_process_group() else 1


def get_rank() -> int:
    """Return this process's rank in the process group, or 0 without one."""
    return dist.get_rank() if has_process_group() else 0


def current_topology() -> Topology:
    """Return the process group's topology or, before one exists, the launcher's."""
    launched = launcher_topology() or Topology()
    if not has_process_group():
        return launched
    local_size = launched.local_size if launched.world_size == get_world_size() else 0
    return Topology(get_rank(), get_world_size(), local_size)


def get_local_rank() -> int:
    """Return this process's rank on its machine."""
    told = os.environ.get("LOCAL_RANK")
    return current_topology().local_rank if told is None else int(told)


def get_local_size() -> int:
    """Return the number of ranks on this machine."""
    return current_topology().local_size


def is_main_process() -> bool:
    """Return whether this is rank 0."""
    return get_rank() == 0


def cpu_group(timeout: timedelta | None = None) -> Any:
    """Return a gloo group of all ranks, since Python objects should not pass through, or wait for, a GPU.

    The first call makes it, with that call's `timeout`.
    """
    if dist.get_backend() == "gloo":
        return dist.group.WORLD
    if dist.group.WORLD not in _cpu_groups:
        _cpu_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timeout)
    return _cpu_groups[dist.group.WORLD]


def synchronize() -> None:
    """Wait until every rank has arrived here."""
    if get_world_size() > 1:
        dist.barrier(group=cpu_group())


def broadcast(data: T, src: int = 0) -> T:
    """Return the picklable `data` of rank `src`, on every rank."""
    box = [data]
    if get_world_size() > 1:
        dist.broadcast_object_list(box, src=src, group=cpu_group())
    return box[0]


def all_gather(data: T) -> list[T]:
    """Return every rank's picklable `data`, in rank order, on every rank."""
    gathered = [data] * get_world_size()
    if len(gathered) > 1:
        dist.all_gather_object(gathered, data, group=cpu_group())
    return gathered


def gather(data: T, dst: int = 0) -> list[T]:
    """Return every rank's picklable `data` on rank `dst`, and an empty list elsewhere."""
    gathered = [data] * get_world_size() if get_rank() == dst else []
    if get_world_size() > 1:
        dist.gather_object(data, gathered or None, dst=dst, group=cpu_group())
    return gathered


def reduce_loss_dict(losses: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """Average each loss over the ranks that have it, for logging. Several ranks get no gradients."""
    if get_world_size() < 2:
        return losses
    ranks = all_gather({name: float(loss.detach()) for name, loss in losses.items()})
    return {
        name: torch.tensor([rank[name] for rank in ranks if name in rank]).mean()
        for name in sorted(set().union(*ranks))
    }

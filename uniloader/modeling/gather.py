"""All ranks' rows in one tensor, for a loss over the global batch."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from uniloader.utils import comm


def gather_rows(rows: Tensor) -> Tensor:
    """Return all ranks' `rows`, joined in the order of the ranks. Every rank must give the same shape.

    Each rank gets back, for its own rows, the sum of the gradients of all ranks' losses.
    """
    return _Gather.apply(rows) if comm.get_world_size() > 1 else rows


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        parts = [rows.new_empty(rows.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()]

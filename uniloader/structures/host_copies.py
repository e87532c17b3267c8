"""Reading a batch's sizes, masks and labels without waiting for its GPU, from copies on the host."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_COPIES = (
    WeakTensorKeyDictionary()
)  # not attributes, which a tensor's copies and saved files would take along
_MAX_BYTES = 2**22


def with_host_copy(moved: Tensor, original: Tensor) -> Tensor:
    """Return `moved`, a copy of the CPU's `original` on a device, having prepared it for `on_host`.

    Floats, bytes and large tensors get no copy: they are pixels, on which no model branches.
    """
    is_plain = original.layout == torch.strided and not (original.is_nested or moved.is_inference())
    is_pixels = original.is_floating_point() or original.dtype == torch.uint8
    if original.is_cpu and not moved.is_cpu and is_plain and not is_pixels and original.nbytes <= _MAX_BYTES:
        # A clone, as the original's memory is to be used again.
        _COPIES[moved] = original.clone(), moved._version
    return moved


def on_host(tensor: Tensor) -> Tensor:
    """Return the values of `tensor` on the CPU, to be read only.

    That waits for the device, unless `tensor` is one of a batch's integer tensors, unchanged since its move.
    As for autograd, a write through `.data` or from outside torch does not count as a change.
    """
    copy, version = _COPIES.get(tensor, (None, None))
    return copy if copy is not None and version == tensor._version else tensor.cpu()


def to_device(values: Any, device: torch.device) -> Tensor:
    """Return a tensor or numbers on `device`. Unlike `torch.tensor(device=)`, it does not wait for a GPU."""
    original = torch.as_tensor(values)
    # Another device may read `original` only when its memory has been used again.
    return with_host_copy(original.to(device, non_blocking=device.type in ("cuda", "meta")), original)


def where(mask: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    """Return an index on `device` that selects what the CPU's `mask` does. Indexing by a mask would wait."""
    return tuple(to_device(index.contiguous(), device) for index in mask.nonzero(as_tuple=True))

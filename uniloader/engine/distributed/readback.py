"""Bringing all that a step reads from its GPU to the CPU, with one wait."""

import torch
from torch import Tensor


class Readback:
    """Copies to the CPU that share a wait. A device works in order, so the last vouches for the rest."""

    def __init__(self) -> None:
        self._busy: set[torch.device] = set()

    def start(self, tensor: Tensor) -> Tensor:
        """Return a CPU tensor that has the present values of `tensor` after the next `read` or `wait`."""
        if not tensor.is_cpu:
            self._busy.add(tensor.device)
        return tensor.detach().to("cpu", non_blocking=True, copy=True)

    def read(self, tensor: Tensor) -> Tensor:
        """Wait for the device, and return `tensor` on the CPU."""
        values = tensor.cpu()
        self._busy.discard(tensor.device)
        return values

    def wait(self) -> None:
        """Wait for the copies that no `read` has come after."""
        for device in list(self._busy):
            self.read(torch.zeros(1, device=device))

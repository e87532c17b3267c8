"""Every call of the loader that needs CUDA."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, Self

import torch

_PORTABLE = 1  # cudaHostRegisterPortable: for every device, and not only the current one


@cache
def _stream_of(index: int) -> Any:
    """One for all loaders, as torch keeps the device memory that a stream has freed for that stream alone."""
    return torch.cuda.Stream(index)


class Cuda:
    """Pins memory, and copies from it to one GPU on a stream of its own, beside the computation."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @classmethod
    def of(cls, device: torch.device) -> Self | None:
        """Return one for `device`, or None if that is no GPU of CUDA's."""
        return cls(device) if device.type == "cuda" and torch.cuda.is_available() else None

    @cached_property
    def _stream(self) -> Any:
        index: int | None = self._device.index
        return _stream_of(torch.cuda.current_device() if index is None else index)

    def register(self, address: int, size: int) -> str | None:
        """Pin a range of memory. Returns why not, if it fails."""
        runtime, device = torch.cuda.cudart(), self._stream.device

        def call() -> Any:
            torch.cuda.set_device(device)
            return runtime.cudaHostRegister(address, size, _PORTABLE)

        # A failure stays its thread's last error, which the next kernel would raise. torch cannot clear that.
        with ThreadPoolExecutor(1) as thread:
            status = thread.submit(call).result()
        return runtime.cudaGetErrorString(status) if int(status) else None

    def unregister(self, address: int) -> None:
        """Undo `register`."""
        with torch.cuda.device(self._stream.device):
            torch.cuda.check_error(int(torch.cuda.cudart().cudaHostUnregister(address)))

    @contextmanager
    def copying(self) -> Iterator[None]:
        """The block for `copy`. Its stream waits for no other, and has device memory of its own."""
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Begin to copy a contiguous tensor. Unless it is pinned, it first goes into torch's pinned cache."""
        return tensor.pin_memory().to(self._stream.device, non_blocking=True)

    def record(self) -> Any:
        """Return an event, with `query` and `synchronize`, for the end of the copies so far."""
        return self._stream.record_event()

    def hand_over(self, copies: Iterable[torch.Tensor], event: Any) -> None:
        """Have the current stream wait for the copies, and keep their memory until it is done with them."""
        current = torch.cuda.current_stream(self._stream.device)
        current.wait_event(event)
        for tensor in copies:
            tensor.record_stream(current)

"""Slots that a GPU can read by itself."""

import mmap
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from uniloader.loader.workers.cuda import Cuda
from uniloader.loader.workers.shared_memory import Contents, Slot
from uniloader.structures.arrays import LazyArray
from uniloader.utils.first_warning import warn_of_first


class PinnedSlot(Slot):
    """A slot in the consuming process, which is pinned from its first copy to the GPU until it shrinks.

    CUDA knows pinned memory by its address, and gets a second mapping of the file. So the arrays that reach
    users stay pageable: their own `non_blocking` copies end before the slot is used again, and a forked
    child can read them. As the mapping is shared, a fork does not move the pinned pages either.

    Attributes:
        last_copy: The event after which the GPU no longer reads it.
    """

    FILES = Slot.FILES + 1

    def __init__(self, cuda: Cuda) -> None:
        super().__init__()
        self.last_copy: Any = None
        self._cuda, self._may_pin = cuda, True
        self._pinned: Any = None

    @property
    def is_held(self) -> bool:
        if self.last_copy is not None and self.last_copy.query():
            self.last_copy = None
        return self.last_copy is not None or super().is_held

    def read(self, contents: Contents, copied: Collection[type]) -> Any:
        # The tensors go to the GPU, and so are dropped as soon as a `LazyArray` is.
        return super().read(contents, copied if LazyArray in copied else {*copied} - {torch.Tensor})

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The same memory as a contiguous `tensor`, but pinned. None unless it lies in the last result."""
        if (memory := self._lent()) is None or not self._may_pin:
            return None
        start = tensor.data_ptr() - memory.ctypes.data
        if not 0 <= start < start + tensor.nbytes <= len(memory):
            return None
        if self._pinned is None or len(self._pinned) < len(memory):
            self._pin()
        if self._pinned is None:
            return None
        part = torch.from_numpy(self._pinned[start : start + tensor.nbytes])
        return part.view(tensor.dtype).reshape(tensor.shape)

    def empty(self) -> None:
        self._unpin()  # or the GPU would go on reading the old pages, after the file has got new ones
        super().empty()

    def close(self) -> None:
        try:
            self._unpin()
        finally:
            super().close()

    def _pin(self) -> None:
        self._unpin()
        whole = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)
        if problem := self._cuda.register(whole.ctypes.data, len(whole)):
            self._may_pin = False
            warn_of_first(
                "pinning",
                f"{len(whole):,} bytes of shared memory cannot be pinned ({problem}), so batches are copied "
                "once more on their way to the GPU. A lower DATALOADER.PREFETCH_MB pins less.",
            )
        else:
            self._pinned = whole

    def _unpin(self) -> None:
        if self.last_copy is not None:  # only when the pool is closed
            self.last_copy.synchronize()
            self.last_copy = None
        if self._pinned is not None:
            self._cuda.unregister(self._pinned.ctypes.data)
            self._pinned = None

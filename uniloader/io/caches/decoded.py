"""The cache of small images that need no decoding."""

import numpy as np

from uniloader.config import CACHES
from uniloader.io.caches.base import DEFAULT_MAX_GB
from uniloader.io.caches.shrinking import ShrinkingCache, Size, Sizing
from uniloader.io.images.pixels import Pixels


@CACHES.register(built_in=True)
class DecodedCache(ShrinkingCache):
    """Keeps pixels of the smallest size that the transforms need, memory-mapped. Evaluation bypasses it.

    Args:
        folder: In place of `CACHE_DIR`. One under /dev/shm keeps the cache in memory.
        max_gb: Past this size the cache serves what it holds, and takes no more.
        size: The short side to keep, in place of what follows from the transforms.
        sizing: What the task's transforms need. The loader gives it.
    """

    def __init__(
        self,
        folder: str | None = None,
        max_gb: float = DEFAULT_MAX_GB,
        size: int | None = None,
        sizing: Sizing | None = None,
    ) -> None:
        super().__init__(folder, max_gb, size, sizing, "planar RGB")

    def _entry(self, key: bytes) -> memoryview | None:
        return self.store.view(key)

    def _pack(self, pixels: Pixels) -> bytes:
        # Batches are channel-first, so from planes the copy into one is a plain one.
        return np.ascontiguousarray(pixels.transpose(2, 0, 1)).tobytes()

    def _unpack(self, body: memoryview, size: Size) -> Pixels:
        return np.ndarray((3, *size), np.uint8, body).transpose(1, 2, 0)

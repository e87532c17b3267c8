"""The cache of small JPEGs."""

import numpy as np
import simplejpeg

from uniloader.config import CACHES
from uniloader.io.caches.base import DEFAULT_MAX_GB
from uniloader.io.caches.shrinking import ShrinkingCache, Size, Sizing
from uniloader.io.images.pixels import Pixels
from uniloader.utils.errors import ConfigError

_LONGEST_JPEG_SIDE = 65500


@CACHES.register(built_in=True)
class ResizedCache(ShrinkingCache):
    """Keeps images as JPEGs of the smallest size that the transforms need. Evaluation bypasses it.

    Args:
        folder: In place of `CACHE_DIR`. One under /dev/shm keeps the cache in memory.
        max_gb: Past this size the cache serves what it holds, and takes no more.
        size: The short side to keep, in place of what follows from the transforms.
        quality: Of the JPEGs, from 1 to 100.
        sizing: What the task's transforms need. The loader gives it.
    """

    def __init__(
        self,
        folder: str | None = None,
        max_gb: float = DEFAULT_MAX_GB,
        size: int | None = None,
        quality: int = 95,
        sizing: Sizing | None = None,
    ) -> None:
        if not 1 <= quality <= 100:
            raise ConfigError(f"QUALITY is {quality}. Give a number from 1 to 100.")
        self._quality = quality
        super().__init__(folder, max_gb, size, sizing, f"quality {quality}")

    def _pack(self, pixels: Pixels) -> bytes:
        if max(pixels.shape) > _LONGEST_JPEG_SIDE:
            return pixels.tobytes()
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), self._quality, colorsubsampling="420")

    def _unpack(self, body: memoryview, size: Size) -> Pixels:
        if max(size) > _LONGEST_JPEG_SIDE:
            return np.frombuffer(body, np.uint8).reshape(*size, 3)
        return simplejpeg.decode_jpeg(body, fastupsample=True)  # an eighth faster, for under 1 dB

"""A clip's frames through a cache."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from uniloader.io.caches.store import key_of
from uniloader.io.images.pixels import Interpolation, Pixels, PixelSource, resample
from uniloader.io.video.decoding import Decoding
from uniloader.io.video.frames import ImageFrames, VideoFrames

if TYPE_CHECKING:
    from uniloader.io.caches.base import MediaCache
    from uniloader.io.caches.shrinking import ShrinkingCache


class CachedImageFrames(ImageFrames):
    def __init__(self, images: Sequence[Any], cache: "MediaCache") -> None:
        super().__init__(images)
        self._cache = cache

    def _to_read(self, images: list[Any]) -> list[Any]:
        return self._cache.lacking(images)

    def _open(self, number: int) -> PixelSource:
        return self._cache.open_picture(self._images[number])


class ShrunkVideoFrames(VideoFrames):
    """Each frame is an entry, so that clips which overlap share them."""

    def __init__(self, media: Any, decoding: Decoding | None, cache: "ShrinkingCache") -> None:
        super().__init__(media, decoding)
        self._cache = cache

    def read(
        self,
        numbers: Sequence[int],
        size: tuple[int, int] | None = None,
        interpolation: Interpolation = "bilinear",
    ) -> Pixels:
        cache, size, stored = self._cache, size or self.size, self._cache.stored_size(self.size)
        video = f"{self.file.identity}\0{self._decoding.decoder} {self._decoding.device.partition(':')[0]}"
        keys = {number: key_of(f"{video} {number}") for number in numbers}
        frames = {number: held for number, key in keys.items() if (held := cache.held(key))}
        if missing := [number for number in numbers if number not in frames]:
            decoded = super().read(missing, stored, cache.sizing.interpolation)
            frames |= {
                n: cache.add(keys[n], frame, self.size) for n, frame in zip(missing, decoded, strict=True)
            }
        pixels = np.stack([frames[number].decode()[0] for number in numbers])
        return resample(pixels, (0, 0, stored[1], stored[0]), size, interpolation)

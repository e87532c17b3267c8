"""The fast path of one processor: from a sample's pixels and text to inputs that the device finishes."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from uniloader.io.caches.shrinking import Sizing
from uniloader.io.images.pixels import Pixels, Size
from uniloader.processing.fast.family import Family
from uniloader.processing.fast.qwen import QwenClips, without_pixels
from uniloader.processing.fast.tokens import Tokens
from uniloader.processing.fast.unfinished import Pictures, Shrunk, Tiles
from uniloader.processing.huggingface import HuggingFaceProcessor


class FastPath:
    """Stands in for the `processor`, whose images are of this `family`, and whose videos are such `clips`."""

    def __init__(self, processor: HuggingFaceProcessor, family: Family, clips: QwenClips | None) -> None:
        self._processor, self.family, self._clips = processor, family, clips
        self.takes_clips = clips is not None or not processor.takes_videos
        """If not, a sample with a clip has to take the general path."""

    def needed_size(self, size: Size, frames: int = 0) -> Size:
        """Return how far an image of `size`, or a clip of so many `frames`, may shrink beforehand."""
        try:
            last = self._clips.size(frames, size) if self._clips and frames else self.family.sizes(size)[-1]
        except ValueError:  # the processor refuses it, and will say why
            return size
        return last if 0 < math.prod(last) < math.prod(size) else size

    def sizing(self) -> Sizing:
        """Return how far a cache may shrink what goes straight into this path."""
        own = self._processor.image_processor
        parts = [own, self._processor.processor.video_processor] if self._clips else [own]
        digest = xxhash.xxh3_64_hexdigest("".join(part.to_json_string() for part in parts).encode())
        return Sizing(f"{type(own).__name__} {digest}", self._kept_size)

    def _kept_size(self, size: Size) -> Size:
        """A cache does not know whether it keeps an image, or a frame of a clip."""
        needed = self.needed_size(size)
        return max(needed, self._clips.kept_size(size), key=math.prod) if self._clips else needed

    def __call__(
        self, images: Sequence[Shrunk], text: str | None, clips: Sequence[Shrunk], options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return what the processor gives with these `options`, but with `Pictures` for its pixels.

        Raises:
            ValueError: The processor refuses them.
        """
        family, steps = self.family, [self.family.sizes(image.full_size) for image in images]
        sizes = [own[-1] for own in steps]
        if not all(map(all, sizes)):
            raise ValueError("an image is too thin")
        if clips:
            options = {**options, "videos": [without_pixels(len(clip), clip.full_size) for clip in clips]}
        inputs = {} if text is None else self._tokens(text, sizes, options)
        if images:
            for image, own_steps in zip(images, steps, strict=True):
                image.made = image.made or self._pictures(image, own_steps)
            inputs |= {"pixel_values": _gathered(family.layout, images), **family.beside_pixels(sizes)}
        if clips and (own := self._clips):
            for clip, grid in zip(clips, inputs["video_grid_thw"], strict=True):
                clip.made = clip.made or [own.layout.backend.resized(np.asarray(clip), own.size_of(grid))]
            inputs["pixel_values_videos"] = _gathered(own.layout, clips)
        return inputs

    def _pictures(self, image: Shrunk, sizes: list[Size]) -> list[Pixels]:
        pixels = source = np.asarray(image)
        for size in sizes if image.exact else sizes[-1:]:
            pixels = self.family.backend.resized(pixels, size)
        return self.family.pictures(pixels, pixels if image.exact else source)

    @functools.cached_property
    def _tokens(self) -> Tokens:
        return Tokens(self._processor, self.family)


def _gathered(layout: Tiles, media: Sequence[Shrunk]) -> Pictures:
    pictures = [picture for own in media for picture in own.made or ()]
    return Pictures(layout if media[0].exact else layout.inexact(), pictures)

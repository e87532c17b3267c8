"""How many tokens a processor adds to a text for images and videos of given sizes."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from uniloader.io.images.pixels import Size, blank
from uniloader.processing.conversation import Video
from uniloader.processing.huggingface import HuggingFaceProcessor
from uniloader.structures.record import ClipTimes
from uniloader.utils.logs import get_logger

logger = get_logger(__name__)

_TRIED_SIZES = ((32, 32), (480, 640), (1500, 300), (1200, 1600))
_ERRORS_OF_A_FORMULA = (AttributeError, KeyError, TypeError, ValueError, NotImplementedError)


class MediaTokens:
    """Learns that from the processor itself, on blank pixels, once for each size.

    Most processors also have a formula, which is private and leaves out the separators of tiles. Where it
    agrees with them on a few sizes, they are asked only once for each layout of tiles.

    Args:
        added: Takes images and videos, and gives the tokens that the processor adds to a text about them.
    """

    def __init__(
        self, processor: HuggingFaceProcessor, added: Callable[[list[Any], list[Video]], int]
    ) -> None:
        self._processor, self._added = processor, added
        self._known: dict[Hashable, int] = {}
        self._beside_formula: dict[Hashable, int] = {}

    def __call__(self, images: Sequence[Any], videos: Sequence[Video] = ()) -> int:
        """Return the tokens that are added for these, or at most those. Only their shapes count."""
        each = [*(self._of_image(image.shape[:2]) for image in images), *map(self._of_video, videos)]
        if len(each) != 1 and None not in self._known:
            self._known[None] = self._added([], [])
        return sum(each) - (len(each) - 1) * self._known.get(None, 0)

    def sizes_matter(self) -> bool:
        """Return whether images of different sizes get different numbers of tokens."""
        return len(set(self._tried.values())) > 1

    @functools.cached_property
    def _tried(self) -> dict[Size, int]:
        return {size: self._added([blank(*size)], []) for size in _TRIED_SIZES}

    @functools.cached_property
    def _has_formula(self) -> bool:
        for size, tokens in self._tried.items():
            count, layout = self._formula(size) or (None, None)
            if count is None or self._beside_formula.setdefault(layout, tokens - count) != tokens - count:
                return False
        return True

    def _of_image(self, size: Size) -> int:
        if not self.sizes_matter():
            return self._tried[_TRIED_SIZES[0]]
        if size not in self._known:
            count, layout = (self._has_formula and self._formula(size)) or (0, ("size", size))
            if layout not in self._beside_formula:
                self._beside_formula[layout] = self._added([blank(*size)], []) - count
            self._known[size] = count + self._beside_formula[layout]
        return self._known[size]

    def _formula(self, size: Size) -> tuple[int, Hashable] | None:
        own = self._processor.processor
        try:
            count = int(own._get_num_multimodal_tokens(image_sizes=[size]).num_image_tokens[0])
            patches = getattr(own.image_processor, "get_number_of_image_patches", None)
            layout = patches and patches(*size, {})
        except _ERRORS_OF_A_FORMULA as error:
            logger.debug("%s has no formula for the size %s (%r).", self._processor.path, size, error)
            return None
        return count, layout if isinstance(layout, tuple) else None

    def _of_video(self, video: Video) -> int:
        # Some write each frame's time, so all get the latest that has as many digits.
        end = 0 if video.times is None else 10 ** len(f"{video.times.duration:.0f}")
        if (key := (video.frames.shape, end)) not in self._known:
            times = ClipTimes(end - np.linspace(0.2, 0.1, len(video.frames)), end - 0.1) if end else None
            self._known[key] = self._added([], [Video(video.frames, times)])
        return self._known[key]

"""CLIP, SigLIP and LLaVA: an image is resized, perhaps cut to its middle, and is then one tile."""

from typing import Any

import torch

from uniloader.io.images.pixels import Pixels, Size
from uniloader.processing.fast.family import Family, sides_of, unknown
from uniloader.processing.fast.unfinished import Tiles


class Clip(Family):
    """The `Family` of the processors that give all images one size."""

    processors = ("CLIPProcessor", "SiglipProcessor", "LlavaProcessor")
    image_processors = ("CLIPImageProcessor", "SiglipImageProcessor", "LlavaImageProcessor")
    options = ("do_center_crop", "crop_size")

    def __init__(self, own: Any) -> None:
        super().__init__(own)
        size = sides_of(own.size)
        crop = sides_of(own.crop_size) if getattr(own, "do_center_crop", None) else size
        if size.keys() not in ({"shortest_edge"}, {"height", "width"}) or "height" not in crop:
            raise unknown(own, "size")
        self._short_side, self._crop = size.get("shortest_edge"), (crop["height"], crop["width"])
        self._least = size.get("height") or size["shortest_edge"], size.get("width") or size["shortest_edge"]
        if self._crop[0] > self._least[0] or self._crop[1] > self._least[1]:  # it would pad
            raise unknown(own, "crop_size")
        self.layout = Tiles(self._crop, self.backend)

    def sizes(self, size: Size) -> list[Size]:
        if self._short_side is None:
            return [self._least]
        return [(self._short_side * size[0] // min(size), self._short_side * size[1] // min(size))]

    def pictures(self, resized: Pixels, source: Pixels) -> list[Pixels]:
        height, width = self._crop
        top, left = (resized.shape[0] - height) // 2, (resized.shape[1] - width) // 2
        middle = resized[top : top + height, left : left + width]
        # A view would keep all of a thin image in memory until the batch is complete.
        return [middle.copy() if resized.size > 2 * middle.size else middle]

    def for_text(self, sizes: list[Size]) -> dict[str, Any]:
        return {"pixel_values": torch.zeros(()).expand(len(sizes), *self.layout.row_shape)}

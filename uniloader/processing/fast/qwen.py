"""Qwen-VL 2, 2.5 and 3: an image or clip keeps its shape, and is cut into patches."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniloader.io.images.pixels import Pixels, Size, copy_channel_first
from uniloader.processing.fast.family import Family, backend_of, sides_of
from uniloader.processing.fast.unfinished import Tiles, empty
from uniloader.structures.arrays import Buffers

_MOST_TRIED = 1 << 25  # pixels, for a processor whose limit is as good as none


class Patches(Tiles):
    """The layout in which a row is one patch, flat. Those that the model merges follow each other.

    Args:
        own: The image or video processor.
        of_clips: Whether a patch has several frames. That of an image has its one frame as often.
    """

    def __init__(self, own: Any, of_clips: bool) -> None:
        super().__init__((own.patch_size, own.patch_size), backend_of(own))
        self.side, self._merged, self._depth = own.patch_size, own.merge_size, own.temporal_patch_size
        self.row_shape = 3, self._depth if of_clips else 1, self.side, self.side

    def rows_in(self, picture: Pixels) -> int:
        return math.prod(self._grid(picture))

    def cut(self, picture: Pixels, out: Pixels) -> None:
        clip, frames = picture if picture.ndim > 3 else picture[None], self.row_shape[1]
        steps = out.reshape(self._grid(picture)[0], -1, 3, frames, self.side**2).transpose(0, 3, 2, 1, 4)
        for number, target in enumerate(target for step in steps for target in step):
            frame = clip[min(number, len(clip) - 1)]  # the last fills up
            if frame.strides[1:] == (3, 1):  # with the channels together, there are a third as many lines
                copy_channel_first(self._patches(frame), target)
                continue
            copy_channel_first(frame, planes := np.empty((3, *frame.shape[:2]), np.uint8))
            for plane, channel in zip(planes, target, strict=True):
                channel[...] = self._patches(plane)

    def _patches(self, frame: Pixels) -> Pixels:
        """From (H, W, ...) to (patches, pixels, ...). A patch's line is moved as one item, which is fast."""
        (height, _, *channels), side, merged = frame.shape, self.side, self._merged
        lines = frame.reshape(height, -1).view(f"V{side * math.prod(channels)}")
        lines = lines.reshape(height // (merged * side), merged, side, -1, merged).transpose(0, 3, 1, 4, 2)
        return np.ascontiguousarray(lines).view(np.uint8).reshape(-1, side**2, *channels)

    def finish(self, name: str, rows: Tensor, counts: Sequence[int], buffers: Buffers) -> dict[str, Tensor]:
        self.normalize(rows, out := empty((len(rows), 3 * self._depth * self.side**2), rows.device, buffers))
        return {name: out}

    def _grid(self, picture: Pixels) -> tuple[int, int, int]:
        *frames, height, width, _ = picture.shape
        return -(-math.prod(frames) // self.row_shape[1]), height // self.side, width // self.side


class Qwen(Family):
    """The `Family` of Qwen-VL's processors."""

    processors = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
    image_processors = ("Qwen2VLImageProcessor",)
    options = ("min_pixels", "max_pixels", "patch_size", "temporal_patch_size", "merge_size")
    layout: Patches

    def __init__(self, own: Any) -> None:
        super().__init__(own)
        size = sides_of(own.size)
        self._limits = size["shortest_edge"], size["longest_edge"]
        self._factor, self.layout = own.patch_size * own.merge_size, Patches(own, of_clips=False)
        side = math.isqrt(min(2 * self._limits[1], _MOST_TRIED))
        self.extremes = (5, 7), (side, side)

    def sizes(self, size: Size) -> list[Size]:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        return [smart_resize(*size, self._factor, *self._limits)]

    def beside_pixels(self, sizes: list[Size]) -> dict[str, Any]:
        side = self.layout.side
        return {
            "image_grid_thw": torch.tensor([[1, height // side, width // side] for height, width in sizes])
        }


class QwenClips:
    """The geometry and the layout of Qwen-VL's video processor `own`.

    Its sizes differ between versions, and depend on the number of frames. So it is asked for them itself.
    """

    video_processors = ("Qwen2VLVideoProcessor", "Qwen3VLVideoProcessor")

    def __init__(self, own: Any, image_processor: Any) -> None:
        self._own, self.layout = own, Patches(own, of_clips=True)
        of_clips, of_images = (sides_of(part.size)["longest_edge"] for part in (own, image_processor))
        self._most_pixels = of_clips if of_clips > of_images else 0

    def kept_size(self, size: Size) -> Size:
        """Return a size that is enough for a frame of `size` in any clip, or zeros if an image's is."""
        scale = min(1, math.sqrt(self._most_pixels / math.prod(size)))
        return math.ceil(size[0] * scale), math.ceil(size[1] * scale)

    def size(self, frames: int, size: Size) -> Size:
        """Return the size to which so many `frames` of `size` are resized, or raise a `ValueError`."""
        result = self._own(videos=[without_pixels(frames, size)], do_sample_frames=False, return_tensors="pt")
        return self.size_of(result["video_grid_thw"][0])

    def size_of(self, grid: Tensor) -> Size:
        """Return the size of the frames that have this row of `video_grid_thw`."""
        return int(grid[1]) * self.layout.side, int(grid[2]) * self.layout.side


def without_pixels(frames: int, size: Size) -> Tensor:
    """Return a clip that has only a shape. A video processor computes nothing for it but its grid."""
    return torch.empty((frames, 3, *size), dtype=torch.uint8, device="meta")

"""One named output of `FrameSequence`: its geometry in a worker, and its tensor form on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.random import Generator

from uniloader.io.images.pixels import Pixels
from uniloader.transforms.view import View
from uniloader.utils.errors import ConfigError, DataError

_DTYPES = {"float": torch.float32, "half": torch.float16, "byte": torch.uint8}
# BT.601 in the limited range, as ordinary video stores it.
_TO_YCBCR = (
    torch.tensor([[65.481, 128.553, 24.966], [-37.797, -74.203, 112.0], [112.0, -93.786, -18.214]]) / 255
)
_YCBCR_OFFSET = torch.tensor([16.0, 128.0, 128.0])


@dataclass(frozen=True)
class SequenceOutput:
    """Frames are scaled, flipped and cropped, in that order, with one random choice for the whole sequence.

    Args:
        type: Of the tensor.
        scale_width: With `scale_height`, the size to resize to. 0 leaves that side as it is.
        width: With `height`, the size to crop to. 0 takes the whole side.
        size_multiple: The crop's sides are rounded down to multiples of this.
        random_crop: Crop anywhere, and in evaluation from the middle. Otherwise crop from the top left.
        random_flip: Mirror half of the sequences in training.
        normalized: Values run to 1 instead of 255.
        dimension_order: Of frame, channel, height and width, after the batch's axis.
        index_map: For each decoded frame its place in the output, or -1 to drop it.
    """

    type: Literal["float", "half", "byte"] = "float"
    scale_width: int = 0
    scale_height: int = 0
    width: int = 0
    height: int = 0
    size_multiple: int = 1
    random_crop: bool = False
    random_flip: bool = False
    normalized: bool = False
    color_space: Literal["RGB", "YCbCr"] = "RGB"
    dimension_order: str = "fchw"
    index_map: Sequence[int] = ()

    def __post_init__(self) -> None:
        if min(self.scale_width, self.scale_height, self.width, self.height, self.size_multiple - 1) < 0:
            raise ConfigError("a size is out of range. Give sizes of 0 or more, and a SIZE_MULTIPLE from 1.")
        if sorted(self.dimension_order) != sorted("fchw"):
            raise ConfigError(f"DIMENSION_ORDER is {self.dimension_order}. Give f, c, h and w in any order.")
        if self.normalized and self.type == "byte":
            raise ConfigError("bytes cannot be NORMALIZED. Set TYPE float or half.")
        places = sorted(place for place in self.index_map if place != -1)
        if self.index_map and (not places or places != list(range(len(places)))):
            raise ConfigError(
                f"INDEX_MAP is {list(self.index_map)}. Use each place from 0 on once, and -1 to drop a frame."
            )

    def cut(self, frames: Pixels, rng: Generator | None) -> tuple[Pixels, dict[str, int | bool]]:
        """This output's (T, H, W, 3) pixels, and the crop and flip chosen. Evaluation has no `rng`."""
        if self.index_map:
            if len(self.index_map) > len(frames):
                raise ConfigError(
                    f"INDEX_MAP has {len(self.index_map)} entries for {len(frames)} frames. Give one each."
                )
            frames = frames[[self.index_map.index(place) for place in range(max(self.index_map) + 1)]]
        stored = frames.shape[1], frames.shape[2]
        scaled = self.scale_height or stored[0], self.scale_width or stored[1]
        wanted = self.height or scaled[0], self.width or scaled[1]
        height, width = (side - side % self.size_multiple for side in wanted)
        if not (0 < height <= scaled[0] and 0 < width <= scaled[1]):
            raise DataError(
                f"its frames of {scaled[1]}×{scaled[0]} are too small for the crop. "
                "Lower WIDTH, HEIGHT or SIZE_MULTIPLE, or scale them up."
            )
        flipped = self.random_flip and rng is not None and bool(rng.random() < 0.5)
        top, left = (self._origin(room, rng) for room in (scaled[0] - height, scaled[1] - width))
        pixels = View(View.whole(stored).window, scaled, flipped).render(frames)
        choice = {"crop_x": left, "crop_y": top, "flipped": flipped}
        return np.ascontiguousarray(pixels[:, top : top + height, left : left + width]), choice

    def convert(self, frames: torch.Tensor) -> torch.Tensor:
        """From a batch of (B, T, H, W, 3) bytes."""
        if self.color_space == "YCbCr":
            frames = frames.float() @ _TO_YCBCR.T.to(frames.device) + _YCBCR_OFFSET.to(frames.device)
            frames = frames.round() if self.type == "byte" else frames
        if self.normalized:
            frames = frames / 255
        axes = (1 + "fhwc".index(axis) for axis in self.dimension_order)
        return frames.permute(0, *axes).contiguous().to(_DTYPES[self.type])

    def _origin(self, room: int, rng: Generator | None) -> int:
        if not self.random_crop:
            return 0
        return round(room / 2) if rng is None else int(rng.integers(room + 1))

"""What each EXIF orientation does to pixels and to boxes."""

from typing import Any

import numpy as np

# From stored to upright: first the transposition, then the mirrors.
_TRANSPOSED = (5, 6, 7, 8)
_MIRRORED_IN_X = (2, 3, 6, 7)
_MIRRORED_IN_Y = (3, 4, 7, 8)


def known_orientation(tag: Any) -> int:
    """An EXIF orientation tag's value, or 1 where it is absent or nonsense, as viewers take it."""
    return int(tag) if tag in range(1, 9) else 1


def upright_size(stored: tuple[int, int], orientation: int) -> tuple[int, int]:
    """The (height, width) of an image once it is turned upright."""
    return (stored[1], stored[0]) if orientation in _TRANSPOSED else stored


def upright_pixels(stored: Any, orientation: int) -> Any:
    """A view of (..., H, W, 3) pixels, turned upright."""
    pixels = stored.swapaxes(-3, -2) if orientation in _TRANSPOSED else stored
    step_y, step_x = -1 if orientation in _MIRRORED_IN_Y else 1, -1 if orientation in _MIRRORED_IN_X else 1
    return pixels[..., ::step_y, ::step_x, :]


def upright_boxes(stored: Any, orientation: int, size: tuple[int, int]) -> Any:
    """xyxy boxes on the stored pixels, moved onto the upright image, whose size is `size`."""
    boxes = stored[:, [1, 0, 3, 2]] if orientation in _TRANSPOSED else np.array(stored)
    if orientation in _MIRRORED_IN_X:
        boxes[:, [0, 2]] = size[1] - boxes[:, [2, 0]]
    if orientation in _MIRRORED_IN_Y:
        boxes[:, [1, 3]] = size[0] - boxes[:, [3, 1]]
    return boxes

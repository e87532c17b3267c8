"""What each EXIF orientation does to pixels and to boxes."""

from typing import Any, NamedTuple

import numpy as np


class _Turn(NamedTuple):
    """From stored to upright: first the transposition, then the mirrors."""

    transpose: bool
    mirror_x: bool
    mirror_y: bool


_TURNS = {
    1: _Turn(False, False, False),
    2: _Turn(False, True, False),
    3: _Turn(False, True, True),
    4: _Turn(False, False, True),
    5: _Turn(True, False, False),
    6: _Turn(True, True, False),
    7: _Turn(True, True, True),
    8: _Turn(True, False, True),
}


def known_orientation(tag: Any) -> int:
    """The tag's value, or 1 where it is absent or nonsense, as viewers take it."""
    return int(tag) if tag in _TURNS else 1


def upright_size(stored: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (stored[1], stored[0]) if _TURNS[orientation].transpose else stored


def upright_pixels(stored: Any, orientation: int) -> Any:
    """A view of (..., H, W, 3) pixels, turned upright."""
    turn = _TURNS[orientation]
    pixels = stored.swapaxes(-3, -2) if turn.transpose else stored
    return pixels[..., :: -1 if turn.mirror_y else 1, :: -1 if turn.mirror_x else 1, :]


def upright_boxes(stored: Any, orientation: int, size: tuple[int, int]) -> Any:
    """xyxy boxes on the stored pixels, moved onto the upright image, whose size is `size`."""
    turn = _TURNS[orientation]
    boxes = stored[:, [1, 0, 3, 2]] if turn.transpose else np.array(stored)
    if turn.mirror_x:
        boxes[:, [0, 2]] = size[1] - boxes[:, [2, 0]]
    if turn.mirror_y:
        boxes[:, [1, 3]] = size[0] - boxes[:, [3, 1]]
    return boxes

"""One crop, resize and flip as data: views compose, so that pixels are touched once."""

import math
from typing import NamedTuple

import numpy as np

from uniloader.io.images.pixels import Interpolation, Pixels, Window, resample


class View(NamedTuple):
    """Show the `window` (x1, y1, x2, y2) of an image at `size` (height, width). Outside it is black."""

    window: Window
    size: tuple[int, int]
    flipped: bool = False
    interpolation: Interpolation | None = None

    @classmethod
    def whole(cls, size: tuple[int, int]) -> "View":
        """The view that leaves an image of `size` as it is."""
        return cls((0, 0, size[1], size[0]), size)

    @property
    def corners(self) -> Window:
        """Where the output's top left and bottom right lie in the input."""
        x1, y1, x2, y2 = self.window
        return (x2, y1, x1, y2) if self.flipped else self.window

    @property
    def scale(self) -> float:
        """Output pixels per input pixel, along the axis that needs more."""
        x1, y1, x2, y2 = self.window
        return max(self.size[1] / (x2 - x1), self.size[0] / (y2 - y1))

    def leaves(self, input_size: tuple[int, int]) -> bool:
        """Whether the window reaches outside an input of this size."""
        x1, y1, x2, y2 = self.window
        return min(x1, y1) < 0 or x2 > input_size[1] or y2 > input_size[0]

    def then(self, later: "View") -> "View":
        """This view followed by one of its output."""
        x1, y1, x2, y2 = locate_window(self.corners, self.size, later.corners)
        interpolation = later.interpolation or self.interpolation
        return View((min(x1, x2), y1, max(x1, x2), y2), later.size, x1 > x2, interpolation)

    def of_scaled_input(self, scale_x: float, scale_y: float) -> "View":
        """The same view of an input that has been scaled by these factors."""
        x1, y1, x2, y2 = self.window
        window = (x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y)
        return View(window, self.size, self.flipped, self.interpolation)

    def render(self, pixels: Pixels, scale_x: float = 1.0, scale_y: float = 1.0) -> Pixels:
        """Apply the view, which lies inside its input, to that input decoded at the given scales."""
        x1, y1, x2, y2 = self.window
        window = (x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y)
        pixels = resample(pixels, window, self.size, self.interpolation or "bilinear")
        return pixels[..., ::-1, :] if self.flipped else pixels

    def render_padded(self, pixels: Pixels) -> Pixels:
        """Apply the view to its full-size input, which it may leave."""
        height, width = pixels.shape[-3:-1]
        if not self.leaves((height, width)):
            return self.render(pixels)
        x1, y1, x2, y2 = self.window
        left, top, right, bottom = (max(0, math.ceil(gap)) for gap in (-x1, -y1, x2 - width, y2 - height))
        padded = np.pad(pixels, [(0, 0)] * (pixels.ndim - 3) + [(top, bottom), (left, right), (0, 0)])
        window = (x1 + left, y1 + top, x2 + left, y2 + top)
        return View(window, self.size, self.flipped, self.interpolation).render(padded)


def locate_window(corners: Window, size: tuple[int, int], window: Window) -> Window:
    """A `window` in an image of `size`, in the coordinates in which that image has `corners`."""
    left, top, right, bottom = corners
    (x1, y1, x2, y2), (height, width) = window, size
    across, down = right - left, bottom - top
    return (
        left + x1 * across / width,
        top + y1 * down / height,
        left + x2 * across / width,
        top + y2 * down / height,
    )

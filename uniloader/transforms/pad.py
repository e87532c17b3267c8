"""Resizing that neither cuts nor squeezes."""

from numpy.random import Generator

from uniloader.config import TRANSFORMS
from uniloader.io.images.pixels import Interpolation
from uniloader.structures import Sample
from uniloader.transforms.canvas import Geometric
from uniloader.transforms.resize import Size, as_size
from uniloader.transforms.view import View


@TRANSFORMS.register(built_in=True)
class PadResize(Geometric):
    """Add equal black bars on two sides until the image has the shape of `size`, and resize it to that."""

    def __init__(self, size: Size = 224, interpolation: Interpolation = "bilinear") -> None:
        self.size = as_size(size)
        self.interpolation = interpolation

    def view(self, size: tuple[int, int], sample: Sample, rng: Generator) -> View:
        (height, width), (new_height, new_width) = size, self.size
        bar_x = max(0, height * new_width // new_height - width) // 2
        bar_y = max(0, width * new_height // new_width - height) // 2
        window = (-bar_x, -bar_y, width + bar_x, height + bar_y)
        return View(window, self.size, interpolation=self.interpolation)

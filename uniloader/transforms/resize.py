"""Resizing the whole image."""

from numpy.random import Generator

from uniloader.config import TRANSFORMS
from uniloader.io.images.pixels import Interpolation
from uniloader.structures import Sample
from uniloader.transforms.canvas import Geometric
from uniloader.transforms.view import View
from uniloader.utils.errors import ConfigError

Size = int | tuple[int, int]


def as_size(size: Size) -> tuple[int, int]:
    """Return a `SIZE` option as (height, width). One number is the side of a square."""
    height, width = (size, size) if isinstance(size, int) else size
    if min(height, width) < 1:
        raise ConfigError(f"SIZE is {size}. Give a size of 1 pixel or more.")
    return height, width


@TRANSFORMS.register(built_in=True)
class Resize(Geometric):
    """Resize to `size`, a square's side or [height, width], whatever the aspect ratio."""

    def __init__(self, size: Size = 224, interpolation: Interpolation = "bilinear") -> None:
        self.size = as_size(size)
        self.interpolation = interpolation

    def view(self, size: tuple[int, int], sample: Sample, rng: Generator) -> View:
        return View(View.whole(size).window, self.size, interpolation=self.interpolation)


@TRANSFORMS.register(built_in=True)
class ResizeShortestEdge(Geometric):
    """Resize the short side to `size`, or to less where the long side would pass `max_size`.

    From a list of sizes, training draws one and evaluation takes the largest.
    """

    def __init__(
        self,
        size: int | list[int] = 224,
        max_size: int | None = None,
        interpolation: Interpolation = "bilinear",
    ) -> None:
        self.sizes = [size] if isinstance(size, int) else list(size)
        if min(self.sizes, default=0) < 1 or (max_size is not None and max_size < 1):
            raise ConfigError(f"SIZE is {size} and MAX_SIZE {max_size}. Give sizes of 1 pixel or more.")
        self.max_size = max_size
        self.interpolation = interpolation

    def view(self, size: tuple[int, int], sample: Sample, rng: Generator) -> View:
        short, long = sorted(size)
        new_short = self.sizes[rng.integers(len(self.sizes))] if len(self.sizes) > 1 else self.sizes[0]
        if self.max_size is not None and new_short * long > self.max_size * short:
            new_short = max(1, round(self.max_size * short / long))
        new_long = new_short * long // short
        new_long = min(new_long, self.max_size or new_long)
        new_size = (new_short, new_long) if size[0] <= size[1] else (new_long, new_short)
        return View(View.whole(size).window, new_size, interpolation=self.interpolation)

    def for_test(self) -> "ResizeShortestEdge":
        """Return the resize to the largest of the sizes."""
        return ResizeShortestEdge(max(self.sizes), self.max_size, self.interpolation)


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

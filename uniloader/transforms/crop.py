"""Crops. None removes a referent, or a box that a question names."""

import math

from numpy.random import Generator

from uniloader.config import TRANSFORMS
from uniloader.io.images.pixels import Interpolation, Window
from uniloader.structures import Sample
from uniloader.transforms.canvas import Compose, Geometric
from uniloader.transforms.resize import Resize, Size, as_size
from uniloader.transforms.view import View, protected_region
from uniloader.utils.errors import ConfigError

_ATTEMPTS = 10


@TRANSFORMS.register(built_in=True)
class CenterCrop(Geometric):
    """Cut `size` from the middle, padding a smaller image with black.

    A sample with a referent or named boxes is squeezed into `size` whole: moving the window to such a box
    would give the answer away.
    """

    def __init__(self, size: Size = 224) -> None:
        self.size = as_size(size)

    def view(self, size: tuple[int, int], sample: Sample, rng: Generator) -> View:
        if protected_region(sample) is not None:
            return View(View.whole(size).window, self.size)
        top, left = (_centred(side, length) for side, length in zip(size, self.size, strict=True))
        return View((left, top, left + self.size[1], top + self.size[0]), self.size)


@TRANSFORMS.register(built_in=True)
class RandomCrop(Geometric):
    """Cut `size` from anywhere, padding a smaller image with black. Evaluation cuts from the middle."""

    def __init__(self, size: Size = 224) -> None:
        self.size = as_size(size)

    def view(self, size: tuple[int, int], sample: Sample, rng: Generator) -> View:
        return View(_random_window(size, self.size, sample, rng), self.size)

    def for_test(self) -> CenterCrop:
        """Return the centre crop of the same size."""
        return CenterCrop(self.size)


@TRANSFORMS.register(built_in=True)
class RandomResizedCrop(Geometric):
    """Cut a part with a random share of the area (`scale`) and width / height (`ratio`); resize it to `size`.

    Evaluation resizes the image until it just covers `size`, and cuts from the middle.
    """

    def __init__(
        self,
        size: Size = 224,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: Interpolation = "bilinear",
    ) -> None:
        for name, (low, high) in {"SCALE": scale, "RATIO": ratio}.items():
            if not 0 < low <= high:
                raise ConfigError(f"{name} is [{low}, {high}]. Give [low, high], both above 0.")
        self.size, self.scale, self.ratio = as_size(size), scale, ratio
        self.interpolation = interpolation

    def view(self, size: tuple[int, int], sample: Sample, rng: Generator) -> View:
        window = _random_window(size, self._part_size(*size, rng), sample, rng)
        return View(window, self.size, interpolation=self.interpolation)

    def for_test(self) -> Compose:
        """Return a resize that just covers `size`, and a centre crop."""
        return Compose([_ResizeToCover(self.size, self.interpolation), CenterCrop(self.size)])

    def _part_size(self, height: int, width: int, rng: Generator) -> tuple[int, int]:
        for _ in range(_ATTEMPTS):
            area = height * width * rng.uniform(*self.scale)
            ratio = math.exp(rng.uniform(math.log(self.ratio[0]), math.log(self.ratio[1])))
            part = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < part[0] <= height and 0 < part[1] <= width:
                return part
        ratio = min(max(width / height, self.ratio[0]), self.ratio[1])
        return max(1, min(height, round(width / ratio))), max(1, min(width, round(height * ratio)))


class _ResizeToCover(Resize):
    """Resizes the image, keeping its aspect ratio, until it just covers `size`."""

    def view(self, size: tuple[int, int], sample: Sample, rng: Generator) -> View:
        (height, width), (least_height, least_width) = size, self.size
        covering = (
            max(least_height, height * least_width // width),
            max(least_width, width * least_height // height),
        )
        return View(View.whole(size).window, covering, interpolation=self.interpolation)


def _centred(side: int, length: int) -> int:
    """Where a span of `length` starts if it is centred on `side`, rounded as torchvision does it."""
    return round((side - length) / 2) if length <= side else -((length - side) // 2)


def _random_window(size: tuple[int, int], part: tuple[int, int], sample: Sample, rng: Generator) -> Window:
    region = protected_region(sample)
    left, right = _random_span(size[1], part[1], region and region[0::2], rng)
    top, bottom = _random_span(size[0], part[0], region and region[1::2], rng)
    return left, top, right, bottom


def _random_span(side: int, length: int, keep: tuple[float, ...] | None, rng: Generator) -> tuple[int, int]:
    """A span of `length` that holds `keep`, or a longer one where `keep` needs it."""
    if length >= side:
        return _centred(side, length), _centred(side, length) + length
    low, high = (side, 0) if keep is None else (max(0, math.floor(keep[0])), min(side, math.ceil(keep[1])))
    length = max(length, high - low)
    start = int(rng.integers(max(0, high - length), min(low, side - length) + 1))
    return start, start + length

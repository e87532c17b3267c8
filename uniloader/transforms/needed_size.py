"""How far an image may shrink before a chain of transforms, with no draw of theirs losing detail."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from uniloader.io.caches.shrinking import Size, Sizing
from uniloader.io.images.pixels import Interpolation
from uniloader.structures import Transform
from uniloader.transforms.canvas import flattened
from uniloader.transforms.choice import RandomChoice
from uniloader.transforms.geometry import (
    CenterCrop,
    PadResize,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    ResizeShortestEdge,
)
from uniloader.transforms.temporal import SampleFrames
from uniloader.transforms.text import TextTransform
from uniloader.transforms.view import View

MAX_ZOOM = 1.5
"""The smallest random crops would ask for nearly every image in full. This much of their SIZE is kept."""

_CROPS = (CenterCrop, RandomCrop)
_RESIZES = (Resize, ResizeShortestEdge, PadResize, RandomResizedCrop, Sizing)


def sizing_for(transforms: Sequence[Transform], exact: bool = False, then: Sizing | None = None) -> Sizing:
    """Work out how far a cache may shrink the images that go through `transforms`.

    `then` is what a resize after those needs, such as a processor's.
    """
    ways = list(_ways([*flattened(transforms), *filter(None, [then])], []))
    if not all(ways):
        ways = [[]]
    description = " or ".join(" > ".join(map(_describe, way)) or "full size" for way in ways)
    interpolation: Interpolation = ways[0][-1].interpolation if ways[0] else "bicubic"
    return Sizing(description, functools.partial(_largest_need, ways), interpolation, exact)


def _ways(transforms: Sequence[Any], steps: list[Any]) -> Iterator[list[Any]]:
    """Yield, for each path through the random choices, the crops and resizes that decide the size.

    They end with the last resize before a transform that needs pixels.
    """
    for number, transform in enumerate(transforms):
        kind = type(transform)  # a subclass may do anything
        if kind is RandomChoice:
            for chain in transform.chains:
                yield from _ways([*chain, *transforms[number + 1 :]], steps)
            return
        if kind in _CROPS + _RESIZES:
            steps = [*steps, transform.for_test() if kind is ResizeShortestEdge else transform]
        elif kind is not RandomFlip and not isinstance(transform, TextTransform | SampleFrames):
            break
    while steps and isinstance(steps[-1], _CROPS):
        steps = steps[:-1]
    yield steps


def _largest_need(ways: list[list[Any]], size: Size) -> Size:
    heights, widths = zip(*(_need(steps, size) for steps in ways), strict=True)
    return max(heights), max(widths)


def _need(steps: list[Any], original: Size) -> Size:
    """The size at which an image of size `original` still has all the detail that the `steps` keep.

    What is lost in one resize no later one brings back, so the smallest of them decides.
    """
    needed = size = original
    scale = 1.0
    for number, step in enumerate(steps):
        if isinstance(step, _CROPS):
            size = step.size
            continue
        if isinstance(step, RandomResizedCrop):
            scale, size = scale * _zoom(step, size), step.size
        else:
            view = _view_of(step, size)
            scale, size = scale * view.scale, view.size
        covering = math.ceil(original[0] * scale - 1e-6), math.ceil(original[1] * scale - 1e-6)
        # With just the size that the chain starts by making, a cached image needs no resize at all.
        candidate = size if number == 0 and isinstance(step, ResizeShortestEdge | Sizing) else covering
        needed = max(1, min(needed[0], candidate[0])), max(1, min(needed[1], candidate[1]))
    return needed


def _view_of(step: Any, size: Size) -> View:
    if isinstance(step, Sizing):
        return View(View.whole(size).window, step.needed(size))
    return step.view(size, None, None)


def _zoom(crop: RandomResizedCrop, size: Size) -> float:
    """The most that `crop` enlarges an image of `size`, within `MAX_ZOOM`."""
    area = size[0] * size[1] * min(crop.scale[0], 1)
    height = min(size[0], math.sqrt(area / crop.ratio[1]))
    width = min(size[1], math.sqrt(area * crop.ratio[0]))
    # An image that no drawn part fits into is cut to the nearest ratio instead.
    height, width = min(height, size[1] / crop.ratio[0]), min(width, size[0] * crop.ratio[1])
    return min(max(crop.size[0] / height, crop.size[1] / width), MAX_ZOOM * max(crop.size) / min(size))


def _describe(step: Any) -> str:
    if isinstance(step, Sizing):
        return step.description
    options = (value for name, value in vars(step).items() if name != "interpolation" and value is not None)
    return f"{type(step).__name__} {' '.join(map(str, options))}"

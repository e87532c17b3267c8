"""Scenes of coloured shapes: their objects, relations, captions and pixels."""

import math
from dataclasses import dataclass
from itertools import permutations

from numpy.random import Generator
from PIL import Image, ImageDraw

COLOURS = {
    "red": (225, 50, 45),
    "green": (50, 175, 75),
    "blue": (50, 95, 230),
    "yellow": (240, 210, 50),
    "purple": (160, 70, 200),
    "white": (240, 240, 240),
}
SHAPES = ("circle", "square", "triangle", "cross")
OPPOSITES = {"left of": "right of", "right of": "left of", "above": "below", "below": "above"}
PREDICATES = tuple(OPPOSITES)

_OVERSAMPLING = 4
_CLEAR_DIRECTION = 1.5
_TRIES_PER_OBJECT = 30


@dataclass(frozen=True)
class SceneObject:
    """One shape. Its `box` is xyxy, in pixels."""

    colour: str
    shape: str
    box: tuple[int, int, int, int]

    @property
    def name(self) -> str:
        """The colour and the shape, as in "red circle"."""
        return f"{self.colour} {self.shape}"

    def offset_to(self, other: "SceneObject") -> tuple[float, float]:
        """Return how far the centre of `other` lies to the right of this one's, and below it."""
        left, top, right, bottom = (theirs - own for own, theirs in zip(self.box, other.box, strict=True))
        return (left + right) / 2, (top + bottom) / 2

    def relation_to(self, other: "SceneObject") -> str:
        """Return the predicate that says where this object is, seen from `other`."""
        across, down = self.offset_to(other)
        if abs(across) > abs(down):
            return "left of" if across > 0 else "right of"
        return "above" if down > 0 else "below"


@dataclass(frozen=True)
class Scene:
    """Objects of different colours that do not overlap, on a square of `size` pixels."""

    objects: tuple[SceneObject, ...]
    size: int
    background: tuple[int, ...]

    @property
    def relations(self) -> list[tuple[int, int, str]]:
        """(subject, object, predicate) for every ordered pair."""
        pairs = permutations(range(len(self.objects)), 2)
        return [(a, b, self.objects[a].relation_to(self.objects[b])) for a, b in pairs]

    @property
    def captions(self) -> list[str]:
        """One for each pair of objects, or the name of a lone object.

        Pairs are named in reading order. With both orders, a small model takes far longer to learn them.
        """
        if len(self.objects) == 1:
            return [f"a {self.objects[0].name}"]
        return [
            f"a {self.objects[a].name} {where} a {self.objects[b].name}"
            for a, b, where in self.relations
            if where in ("left of", "above")
        ]

    def render(self) -> Image.Image:
        """Return the scene as an RGB image with smooth edges."""
        image = Image.new("RGB", (self.size * _OVERSAMPLING,) * 2, self.background)
        pen = ImageDraw.Draw(image)
        for item in self.objects:
            _draw_shape(pen, item)
        return image.reduce(_OVERSAMPLING)


def random_scene(rng: Generator, objects: int = 2, size: int = 64) -> Scene:
    """Return a scene of one to six `objects`, each clearly to one side of every other."""
    if not 1 <= objects <= len(COLOURS) or size < 16:
        raise ValueError(f"a scene has 1 to {len(COLOURS)} objects, on at least 16 pixels.")
    colours, shapes = rng.permutation(list(COLOURS)).tolist(), rng.choice(SHAPES, objects).tolist()
    largest = size * 0.58 / math.sqrt(max(objects, 2))
    while True:
        placed: list[SceneObject] = []
        for _ in range(_TRIES_PER_OBJECT * objects):
            side = round(largest * rng.uniform(0.7, 1))
            left, top = rng.integers(0, size - side + 1, 2).tolist()
            box = left, top, left + side, top + side
            item = SceneObject(colours[len(placed)], shapes[len(placed)], box)
            if all(_clearly_apart(item, other) for other in placed):
                placed.append(item)
            if len(placed) == objects:
                return Scene(tuple(placed), size, tuple(rng.integers(20, 60, 3).tolist()))


def _clearly_apart(first: SceneObject, second: SceneObject) -> bool:
    near, far = sorted(map(abs, first.offset_to(second)))
    touching = sum(item.box[2] - item.box[0] for item in (first, second)) / 2
    return far > touching and far > _CLEAR_DIRECTION * near


def _draw_shape(pen: ImageDraw.ImageDraw, item: SceneObject) -> None:
    left, top, right, bottom = (edge * _OVERSAMPLING for edge in item.box)
    right, bottom = right - 1, bottom - 1  # Pillow counts the last pixel in
    colour, third = COLOURS[item.colour], (right - left) / 3
    if item.shape == "circle":
        pen.ellipse((left, top, right, bottom), colour)
    elif item.shape == "square":
        pen.rectangle((left, top, right, bottom), colour)
    elif item.shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
    else:
        pen.rectangle((left + third, top, right - third, bottom), colour)
        pen.rectangle((left, top + third, right, bottom - third), colour)

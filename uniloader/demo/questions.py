"""Questions with one-word answers: on one scene, on two scenes, and on none."""

from dataclasses import replace
from typing import NamedTuple

from numpy.random import Generator

from uniloader.demo.scenes import COLOURS, Scene, random_scene

_SIDES = {"left of": "left", "right of": "right", "above": "top", "below": "bottom"}
_OPPOSITE_WORDS = (("left", "right"), ("top", "bottom"), ("first", "second"), ("yes", "no"))
_COUNTS = {1: "one", 2: "two", 3: "three"}


class Question(NamedTuple):
    """A question, its answer, and its `kind`, such as `count`."""

    kind: str
    text: str
    answer: str


class Quiz(NamedTuple):
    """Some `scenes`, and `questions` on them in a random order."""

    scenes: tuple[Scene, ...]
    questions: list[Question]


def one_scene_quiz(rng: Generator) -> Quiz:
    """Return a scene, with questions on the number of its objects, and on a pair's colours and places."""
    scene = random_scene(rng, int(rng.choice(list(_COUNTS), p=[0.15, 0.7, 0.15])))
    questions = [Question("count", "How many shapes are there?", _COUNTS[len(scene.objects)])]
    if len(scene.objects) == 2:
        for subject, _, where in scene.relations:
            colour, side = scene.objects[subject].colour, _SIDES[where]
            questions.append(Question("colour", f"What colour is the {side} shape?", colour))
            questions.append(Question("place", f"Where is the {colour} shape?", side))
    return _quiz(rng, (scene,), questions)


def two_scene_quiz(rng: Generator) -> Quiz:
    """Return two pairs of objects that share one colour. Either scene alone leaves two answers open."""
    shared, *own = rng.permutation(list(COLOURS))[:3].tolist()
    scenes = tuple(_painted(random_scene(rng), rng.permutation([shared, colour]).tolist()) for colour in own)
    questions = [
        Question("both", "Which colour is in both pictures?", shared),
        Question("first", "Which colour is only in the first picture?", own[0]),
        Question("second", "Which colour is only in the second picture?", own[1]),
    ]
    return _quiz(rng, scenes, questions)


def text_quiz(rng: Generator) -> Quiz:
    """Return questions that need no scene."""
    pairs = [pair[::step] for pair in _OPPOSITE_WORDS for step in (1, -1)]
    return _quiz(rng, (), [Question("word", f"What is the opposite of {a}?", b) for a, b in pairs])


def _painted(scene: Scene, colours: list[str]) -> Scene:
    objects = (replace(item, colour=colour) for item, colour in zip(scene.objects, colours, strict=True))
    return replace(scene, objects=tuple(objects))


def _quiz(rng: Generator, scenes: tuple[Scene, ...], questions: list[Question]) -> Quiz:
    return Quiz(scenes, [questions[number] for number in rng.permutation(len(questions))])

"""Mirroring that keeps left and right true."""

import re

from numpy.random import Generator

from uniloader.config import TRANSFORMS
from uniloader.structures import Sample
from uniloader.transforms.canvas import Geometric
from uniloader.transforms.view import View
from uniloader.utils.errors import ConfigError

_DIRECTION = re.compile(
    r"\b(far|top|upper|lower|bottom)?(left|right)(most|hand|side|wards?)?\b", re.IGNORECASE
)


@TRANSFORMS.register(built_in=True)
class RandomFlip(Geometric):
    """Mirror horizontally with probability `prob`; evaluation never does.

    Directional predicates change by the dataset's flip map. With `keep_directions`, a sample whose text
    says left or right is left alone, since swapping those words would break "right now".
    """

    def __init__(self, prob: float = 0.5, keep_directions: bool = True) -> None:
        if not 0 <= prob <= 1:
            raise ConfigError(f"PROB is {prob}. Give a probability from 0 to 1.")
        self.prob, self.keep_directions = prob, keep_directions

    def view(self, size: tuple[int, int], sample: Sample, rng: Generator) -> View:
        flipped = rng.random() < self.prob and not (self.keep_directions and _names_a_direction(sample))
        return View(View.whole(size).window, size, flipped)

    def for_test(self) -> None:
        """Return None, as evaluation never flips."""
        return


def _names_a_direction(sample: Sample) -> bool:
    record = sample.record
    texts = (
        sample.text,
        record.question,
        *(record.choices or ()),
        *record.extra.get("rationale_choices", ()),
    )
    return any(text and _DIRECTION.search(text) for text in texts)

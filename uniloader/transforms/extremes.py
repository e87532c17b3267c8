"""The chains, with no random choice of a size or a text, among which is the largest that a chain can give."""

import itertools
from collections.abc import Sequence
from typing import Any

from numpy.random import Generator

from uniloader.structures import Sample, Transform
from uniloader.transforms.choice import RandomChoice
from uniloader.transforms.geometry import ResizeShortestEdge
from uniloader.transforms.text import Paragraph, RandomSwapText


def extreme_chains(chain: Sequence[Transform]) -> list[list[Transform]]:
    """Return a chain for each way through the built-in transforms' choices. Others stay as they are."""
    return [[step for steps in way for step in steps] for way in itertools.product(*map(_choices, chain))]


def _choices(transform: Any) -> list[list[Transform]]:
    # By their very types, as a subclass may do anything.
    if (kind := type(transform)) is RandomChoice:
        return [way for chain in transform.chains for way in extreme_chains(chain)]
    if kind is ResizeShortestEdge:  # a processor rounds, so a smaller size may get more tokens
        return [[ResizeShortestEdge(size, transform.max_size)] for size in transform.sizes]
    if kind is RandomSwapText:
        return [[RandomSwapText(transform.field, prob)] for prob in (0, 1)]
    if kind is Paragraph and transform.sample:
        return [[_LongestParagraph(sample=False)]]
    return [[transform]]


class _LongestParagraph(Paragraph):
    """All the sentences and a margin, as a word may have more tokens where it opens the text."""

    def rewrite(self, sample: Sample, rng: Generator) -> None:
        super().rewrite(sample, rng)
        sample.text = f"{sample.text} a a a a"

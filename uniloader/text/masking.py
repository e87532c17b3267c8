"""Choosing and hiding tokens for masked language modelling."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from uniloader.structures import IGNORE_LABEL, Tokenizer
from uniloader.utils.errors import ConfigError

NEVER_MASKED = -1


class Masker:
    """Selects units with probability `prob`.

    One further draw per unit decides for all its tokens: the mask token with probability `replace_prob`,
    random ordinary tokens with `random_prob`, or else no change.
    """

    def __init__(self, tokenizer: Tokenizer, prob: float, replace_prob: float, random_prob: float) -> None:
        if tokenizer.mask_id is None:
            raise ConfigError("the tokenizer has no mask token. Give this task a TOKENIZER that has one.")
        if min(prob, replace_prob, random_prob) < 0 or max(prob, replace_prob + random_prob) > 1 + 1e-9:
            raise ConfigError(
                "MASK_PROB, and REPLACE_PROB plus RANDOM_PROB, are probabilities. Keep each from 0 to 1."
            )
        self._mask_id = tokenizer.mask_id
        self._ordinary_ids = np.setdiff1d(np.arange(tokenizer.vocab_size), list(tokenizer.special_ids))
        self._prob, self._replace_prob, self._random_prob = prob, replace_prob, random_prob

    def __call__(
        self, ids: Sequence[int], units: Sequence[int], rng: Generator
    ) -> tuple[list[int], list[int]]:
        """The masked ids and their labels. `units` numbers each token's unit, or is `NEVER_MASKED`."""
        original, unit = np.asarray(ids, dtype=np.int64), np.asarray(units, dtype=np.int64)
        choice, fate = rng.random((2, unit.max(initial=0) + 1))[:, unit]
        selected = (choice < self._prob) & (unit != NEVER_MASKED)
        masked = np.where(selected & (fate < self._replace_prob), self._mask_id, original)
        randomised = selected & (fate >= self._replace_prob) & (fate < self._replace_prob + self._random_prob)
        masked[randomised] = rng.choice(self._ordinary_ids, size=randomised.sum())
        return masked.tolist(), np.where(selected, original, IGNORE_LABEL).tolist()

"""Filling in hidden words, with or without a picture."""

from typing import Any

from numpy.random import Generator

from uniloader.config import TASKS
from uniloader.structures import Batch, Sample, Tokenizer
from uniloader.text.encoding import TextEncoder
from uniloader.text.masking import NEVER_MASKED, Masker


@TASKS.register()
class MaskedLM:
    """Selects words (or single tokens, without `whole_words`) with probability `mask_prob`.

    A selected one becomes the mask token with `replace_prob`, random tokens with `random_prob`, or stays.
    Each line of a text ends with the tokenizer's end token. A record's picture is part of the batch unless
    `use_image` is off. Evaluation masks the same tokens every time.
    """

    requires = ("captions",)
    default_head = "MaskedLMHead"
    default_evaluator = "MaskedLMEvaluator"

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int = 64,
        pad_to_max: bool = False,
        mask_prob: float = 0.15,
        replace_prob: float = 0.8,
        random_prob: float = 0.1,
        whole_words: bool = True,
        use_image: bool = True,
    ) -> None:
        self.text = TextEncoder(tokenizer, max_length, pad_to_max)
        self.masker = Masker(tokenizer, mask_prob, replace_prob, random_prob)
        self.whole_words = whole_words
        self.uses_pixels = use_image

    def encode(self, sample: Sample, rng: Generator) -> dict[str, Any]:
        tokenizer = self.text.tokenizer
        ids: list[int] = []
        units: list[int] = []
        for line in filter(str.strip, (sample.text or "").split("\n")):
            line_ids, words = tokenizer.tokenize(line)
            if ids:
                ids += tokenizer.suffix_ids
                units += [NEVER_MASKED] * len(tokenizer.suffix_ids)
            first_unit = max(units, default=-1) + 1
            units += [first_unit + unit for unit in (words if self.whole_words else range(len(line_ids)))]
            ids += line_ids
            if len(ids) >= self.text.room:
                break
        ids = self.text.frame(ids)
        units = (
            [NEVER_MASKED] * len(tokenizer.prefix_ids) + units + [NEVER_MASKED] * len(tokenizer.suffix_ids)
        )
        units = [NEVER_MASKED if i in tokenizer.special_ids else u for i, u in zip(ids, units, strict=False)]
        ids, labels = self.masker(ids, units, rng)
        return {"ids": ids, "labels": labels}

    def collate(self, items: list[dict[str, Any]]) -> Batch:
        return self.text.collate([item["ids"] for item in items], [item["labels"] for item in items])

"""From texts to padded ids."""

from collections.abc import Sequence

import numpy as np
import torch

from uniloader.structures import IGNORE_LABEL, Batch, Tokenizer
from uniloader.text.template import Template
from uniloader.utils.errors import ConfigError


class TextEncoder:
    """Encodes texts to at most `max_length` ids, and pads a batch to its longest or to `max_length`.

    The `template` is added to the padded batch.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int,
        pad_to_max: bool = False,
        template: Template | None = None,
    ) -> None:
        self.tokenizer, self.max_length, self.template = tokenizer, max_length, template or Template()
        # Or the mask token's position would depend on the other samples in the rank's batch.
        self.pad_to_max = pad_to_max or self.template.mask_position is not None
        self.room = max_length - len(tokenizer.prefix_ids) - len(tokenizer.suffix_ids)
        if self.room < 1:
            raise ConfigError(
                f"MAX_LENGTH is {max_length}, which leaves no room beside the special tokens. "
                f"Give {max_length - self.room + 1} or more."
            )
        if self.template.mask_position is not None and tokenizer.mask_id is None:
            raise ConfigError("the tokenizer has no mask token. Give this task a TOKENIZER that has one.")
        prompt = tokenizer.tokenize(self.template.prompt)[0] if self.template.prompt else []
        self.prompt_ids = [*tokenizer.prefix_ids, *prompt, *tokenizer.suffix_ids] if prompt else []

    @property
    def mask_column(self) -> int:
        """Where the template's mask token stands in every row of a batch."""
        return len(self.prompt_ids) + self.template.with_mask([0] * self.max_length, 1).index(1)

    def encode(self, text: str) -> list[int]:
        return self.frame(self.tokenizer.tokenize(text)[0])

    def frame(self, ids: Sequence[int]) -> list[int]:
        """As many of the ids as fit, between the special tokens, which truncation thus keeps."""
        return [*self.tokenizer.prefix_ids, *ids[: self.room], *self.tokenizer.suffix_ids]

    def collate(self, rows: Sequence[Sequence[int]], labels: Sequence[Sequence[int]] | None = None) -> Batch:
        """`input_ids` and `attention_mask`, and `labels` if given. Masks follow lengths, never ids."""
        width = max([self.max_length if self.pad_to_max else 0, *map(len, rows)])
        prompt, tokenizer = self.prompt_ids, self.tokenizer

        def stacked(rows: Sequence[Sequence[int]], before: list[int], fill: int, mask: int) -> torch.Tensor:
            def laid_out(row: Sequence[int]) -> list[int]:
                return before + self.template.with_mask([*row, *[fill] * (width - len(row))], mask)

            return pad_rows([laid_out(row) for row in rows], len(laid_out([])), fill)

        batch = {
            "input_ids": stacked(rows, prompt, tokenizer.pad_id, tokenizer.mask_id or 0),
            "attention_mask": stacked([[1] * len(row) for row in rows], [1] * len(prompt), 0, 1),
        }
        if labels is not None:
            batch["labels"] = stacked(labels, [IGNORE_LABEL] * len(prompt), IGNORE_LABEL, IGNORE_LABEL)
        return batch


def pad_rows(rows: Sequence[Sequence[int]], width: int, fill: int) -> torch.Tensor:
    padded = np.full((len(rows), width), fill, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


def word_id(tokenizer: Tokenizer, word: str) -> int | None:
    """The id of a word that is one ordinary token, else None."""
    ids, _ = tokenizer.tokenize(word)
    return ids[0] if len(ids) == 1 and ids[0] not in tokenizer.special_ids else None

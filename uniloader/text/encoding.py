"""From texts to padded ids."""

from collections.abc import Sequence

import numpy as np
import torch

from uniloader.structures import IGNORE_LABEL, Batch, Tokenizer
from uniloader.utils.errors import ConfigError


class TextEncoder:
    """Encodes texts to at most `max_length` ids, and pads a batch to its longest or to `max_length`."""

    def __init__(self, tokenizer: Tokenizer, max_length: int, pad_to_max: bool = False) -> None:
        self.tokenizer, self.max_length, self.pad_to_max = tokenizer, max_length, pad_to_max
        self.room = max_length - len(tokenizer.prefix_ids) - len(tokenizer.suffix_ids)
        if self.room < 1:
            raise ConfigError(
                f"MAX_LENGTH is {max_length}, which leaves no room beside the special tokens. "
                f"Give {max_length - self.room + 1} or more."
            )

    def encode(self, text: str) -> list[int]:
        return self.frame(self.tokenizer.tokenize(text)[0])

    def frame(self, ids: Sequence[int]) -> list[int]:
        """As many of the ids as fit, between the special tokens, which truncation thus keeps."""
        return [*self.tokenizer.prefix_ids, *ids[: self.room], *self.tokenizer.suffix_ids]

    def collate(self, rows: Sequence[Sequence[int]], labels: Sequence[Sequence[int]] | None = None) -> Batch:
        """`input_ids` and `attention_mask`, and `labels` if given. Masks follow lengths, never ids."""
        width = max([self.max_length if self.pad_to_max else 0, *map(len, rows)])
        batch = {
            "input_ids": pad_rows(rows, width, self.tokenizer.pad_id),
            "attention_mask": pad_rows([[1] * len(row) for row in rows], width, 0),
        }
        return batch if labels is None else {**batch, "labels": pad_rows(labels, width, IGNORE_LABEL)}


def pad_rows(rows: Sequence[Sequence[int]], width: int, fill: int) -> torch.Tensor:
    padded = np.full((len(rows), width), fill, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)

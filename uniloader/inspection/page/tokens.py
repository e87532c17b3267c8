"""Token ids as the words that they stand for."""

from collections.abc import Sequence

import torch

from uniloader.inspection.page.markup import Html, tag
from uniloader.structures import IGNORE_LABEL, Batch, Tokenizer


def token_rows(batch: Batch, rows: list[int], tokenizer: Tokenizer) -> list[Html]:
    """The texts in these rows of `input_ids`, without their padding. A row may hold several."""
    ids = batch["input_ids"]

    def lined_up(name: str, default: int) -> list[list[int]]:
        value = batch.get(name)
        if not isinstance(value, torch.Tensor) or value.shape != ids.shape:
            value = torch.full_like(ids, default)
        return value[rows].flatten(0, -2).tolist()

    texts = zip(
        lined_up("input_ids", 0), lined_up("labels", IGNORE_LABEL), lined_up("attention_mask", 1), strict=True
    )
    return [
        tag(
            "div",
            [_chip(tokenizer, token, label) for token, label, seen in zip(*text, strict=True) if seen],
            class_="chips",
        )
        for text in texts
        if any(text[2])
    ]


def _chip(tokenizer: Tokenizer, token: int, label: int) -> Html:
    word, title = _word(tokenizer, token), f"id {token}"
    if label == IGNORE_LABEL:
        return tag("span", word, title=title, class_="special" if token in tokenizer.special_ids else None)
    if label == token:
        return tag("span", word, title=f"{title}, to be predicted", class_="target")
    answer = tag("b", _word(tokenizer, label))
    return tag(
        "span", word, " → ", answer, title=f"{title}, with the label {label}", class_="target replaced"
    )


def _word(tokenizer: Tokenizer, token: int) -> str:
    roles: dict[str, Sequence[int | None]] = {
        "[mask]": [tokenizer.mask_id],
        "[start]": tokenizer.prefix_ids,
        "[end]": tokenizer.suffix_ids,
        "[unknown]": [getattr(tokenizer, "unk_id", None)],
    }
    role = next((name for name, ids in roles.items() if token in ids), None)
    return role or (0 <= token < tokenizer.vocab_size and tokenizer.decode([token])) or f"[{token}]"

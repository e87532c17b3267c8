"""Texts whose words point at boxes, as in `Why does person 2 smile ?`."""

import re
from collections.abc import Sequence

from uniloader.structures import Sample, Tokenizer

NO_BOX = -1

Tokens = list[tuple[int, int]]
"""Each token's id, and the row of the box that it names."""


def grounded_tokens(tokenizer: Tokenizer, text: str, named: Sequence[int], sample: Sample) -> Tokens:
    """The tokens of a text that writes each of the record's `named` boxes as its class and its number.

    A crop renumbers the boxes, so the numbers in the text become the rows that they have in the sample.
    """
    box_ids = [] if sample.box_ids is None else list(sample.box_ids)
    rows = {box: box_ids.index(box) for box in named if box in box_ids}
    pieces, end = [], 0
    if rows:
        # The class keeps "2 cups" from being taken for a mention of box 2.
        forms = (f"{_class_pattern(sample, row)} {box}" for box, row in rows.items())
        for match in re.finditer(rf" ?\b(?:{'|'.join(forms)})\b", text, re.IGNORECASE):
            name, _, box = match[0].rpartition(" ")
            pieces += [(text[end : match.start()], NO_BOX), (f"{name} {rows[int(box)]}", rows[int(box)])]
            end = match.end()
    pieces.append((text[end:], NO_BOX))
    return [(token, row) for piece, row in pieces if piece for token in tokenizer.tokenize(piece)[0]]


def _class_pattern(sample: Sample, row: int) -> str:
    """Any word, where the class has no known name."""
    label, names = 0 if sample.labels is None else sample.labels[row], sample.metadata.class_names
    return re.escape(names[label]) if 0 < label < len(names) else r"\w+"

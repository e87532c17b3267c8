"""What stands around a text: a prompt before it, and a mask token at which a model gives its answer."""

from dataclasses import dataclass
from typing import Literal

_INSERT_AT = 10

MaskPosition = Literal["append", "prepend", "replace", "insert"]


@dataclass(frozen=True)
class Template:
    """The `TEMPLATE` option of the text tasks.

    Args:
        prompt: Goes before the text, between special tokens of its own. It is never cut, masked or
            predicted, and does not count towards `MAX_LENGTH`.
        mask_position: Adds a mask token to the text, once that is padded to `MAX_LENGTH`: after the padding,
            before the first token, in place of the first token, or at index 10.
    """

    prompt: str = ""
    mask_position: MaskPosition | None = None

    def with_mask(self, padded: list[int], mask: int) -> list[int]:
        """A padded row of ids, attention or labels, with `mask` in the mask token's place."""
        if self.mask_position is None:
            return padded
        at = {"append": len(padded), "insert": _INSERT_AT}.get(self.mask_position, 0)
        return [*padded[:at], mask, *padded[at + (self.mask_position == "replace") :]]

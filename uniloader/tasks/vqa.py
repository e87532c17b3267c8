"""Answering an open question about an image or clip."""

from uniloader.config import TASKS
from uniloader.structures import Tokenizer


@TASKS.register(built_in=True)
class Vqa:
    """Answers an open question about an image or clip, with one word in the place of a mask token.

    With a processor the answer is generated, and the options are `prompt`, `max_length` and `generate`.
    """

    def __init__(self, tokenizer: Tokenizer, max_length: int = 30, stage: str = "train") -> None:
        self.tokenizer, self.max_length, self.stage = tokenizer, max_length, stage

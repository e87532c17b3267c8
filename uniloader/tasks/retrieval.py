"""Finding the image for a text, and the text for an image."""

from typing import Any, Self

from numpy.random import Generator

from uniloader.config import TASKS, configurable
from uniloader.structures import Batch, Sample, Tokenizer
from uniloader.tasks.base import TextTask, changed
from uniloader.text.encoding import Template, TextEncoder


@TASKS.register(built_in=True)
class Retrieval(TextTask):
    """Finds the image for a text, and the text for an image.

    Training has one caption per image, and equal `group_ids` mark pairs that are no negatives. Evaluation has
    all captions, flattened, and `text_to_image` gives each one's row among the images.
    """

    requires = ("image", "captions")
    default_head = "RetrievalHead"
    default_evaluator = "RetrievalEvaluator"

    @configurable
    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int = 32,
        pad_to_max: bool = False,
        template: Template | None = None,
        stage: str = "train",
    ) -> None:
        self.text = TextEncoder(tokenizer, max_length, pad_to_max, template)
        self.stage = stage

    def for_prediction(self) -> Self:
        """Return the form that also takes an image with no text, to embed it."""
        return changed(self, requires=("image",))

    def encode(self, sample: Sample, rng: Generator) -> dict[str, Any]:
        texts = [sample.text or ""] if self.stage == "train" else sample.texts or [""]
        return {"rows": [self.text.encode(text) for text in texts]}

    def collate(self, items: list[dict[str, Any]]) -> Batch:
        return self.collate_rows(items, self.stage)

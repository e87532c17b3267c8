"""`Retrieval` for a dual encoder and its processor."""

from typing import Any, Self

import torch
from numpy.random import Generator

from uniloader.processing import HuggingFaceProcessor
from uniloader.structures import Batch, Sample
from uniloader.tasks.base import changed
from uniloader.tasks.processed.base import ProcessedTask, checked_length, prompt_of
from uniloader.text.encoding import Template


class ProcessedRetrieval(ProcessedTask):
    """Gives each image with one caption or, in evaluation, with all of them and `text_to_image`."""

    objective = "Retrieval"
    requires = ("image", "captions")
    default_evaluator = "RetrievalEvaluator"

    def __init__(
        self,
        processor: HuggingFaceProcessor,
        max_length: int | None = None,
        pad_to_max: bool = False,
        template: Template | None = None,
        stage: str = "train",
    ) -> None:
        processor.require(self.objective, images=True, text=True)
        self.processor, self.max_length, self.stage = processor, checked_length(max_length), stage
        self._width = processor.full_width(max_length) if pad_to_max else 0
        self._prefix = f"{prompt} " if (prompt := prompt_of(template)) else ""
        processor.text("a", self.max_length)  # so that a width that is not known shows now

    def for_prediction(self) -> Self:
        """Return the form that also takes an image with no text, to embed it."""
        return changed(self, requires=("image",))

    def encode(self, sample: Sample, rng: Generator) -> dict[str, Any]:
        texts = [sample.text or ""] if self.stage == "train" else sample.texts or [""]
        rows = [self.processor.text(self._prefix + text, self.max_length) for text in texts]
        return {"image": self.processor(sample.image), "rows": rows}

    def collate(self, items: list[dict[str, Any]]) -> Batch:
        inputs = self.processor.join([item["image"] for item in items])
        inputs |= self.processor.join([row for item in items for row in item["rows"]], width=self._width)
        if self.stage == "train":
            return {"inputs": inputs | {"return_loss": True}}
        owners = [number for number, item in enumerate(items) for _ in item["rows"]]
        return {"inputs": inputs, "text_to_image": torch.tensor(owners)}

"""`Classification` for an image classifier or, with templates, a dual encoder, and its processor."""

from typing import Any

from numpy.random import Generator

from uniloader.config import BuildContext, CfgNode, plain_arguments
from uniloader.processing import HuggingFaceProcessor
from uniloader.structures import Batch, Sample
from uniloader.tasks.classification import Classification
from uniloader.tasks.processed.base import ProcessedTask, checked_length


class ProcessedClassification(Classification, ProcessedTask):
    """Has the `options` of `Classification`. Its `inputs` hold `labels` or, zero-shot, all classes' texts."""

    objective = "Classification"

    def __init__(self, processor: HuggingFaceProcessor, context: BuildContext, **options: Any) -> None:
        processor.require(self.objective, images=True, text=bool(options.get("templates")))
        self.processor = processor
        super().__init__(context, **options)

    @classmethod
    def read_options(cls, cfg: CfgNode) -> dict[str, Any]:
        return plain_arguments(Classification, cfg)

    def encode(self, sample: Sample, rng: Generator) -> dict[str, Any]:
        return super().encode(sample, rng) | {"image": self.processor(sample.image)}

    def collate(self, items: list[dict[str, Any]]) -> Batch:
        batch, inputs = super().collate(items), self.processor.join([item["image"] for item in items])
        return batch | {"inputs": inputs if self.zero_shot else inputs | batch}

    def _prepare_text(self, context: BuildContext, max_length: int | None) -> None:
        self._max_length = checked_length(max_length)

    def _tokenized(self, texts: list[str]) -> Batch:
        return self.processor.join([self.processor.text(text, self._max_length) for text in texts])

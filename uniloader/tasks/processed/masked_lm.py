"""`MaskedLM` for a model and its tokenizer or processor."""

from typing import Any, Self

from numpy.random import Generator

from uniloader.config import CfgNode
from uniloader.processing import HuggingFaceProcessor
from uniloader.structures import Batch, Sample
from uniloader.tasks.base import changed
from uniloader.tasks.masked_lm import MaskedLM
from uniloader.tasks.processed.base import ProcessedTask
from uniloader.utils.errors import ConfigError


class ProcessedMaskedLM(ProcessedTask):
    """Masks as `MaskedLM` does, with its `options`. A processor that takes images gets the record's."""

    objective = "MaskedLM"
    requires = ("captions",)
    default_evaluator = "MaskedLMEvaluator"

    def __init__(self, processor: HuggingFaceProcessor, **options: Any) -> None:
        processor.require(self.objective, text=True)
        if processor.tokenizer.mask_id is None:
            raise ConfigError(
                f"{processor.path} cannot serve MaskedLM, as its tokenizer has no mask token. Choose "
                "another PATH, or another TYPE."
            )
        self.processor, self._plain = processor, MaskedLM(processor.tokenizer, **options)
        text = self._plain.text
        limit = processor.max_length - len(text.prompt_ids) - (text.template.mask_position is not None)
        if text.max_length > limit:
            self._plain = MaskedLM(processor.tokenizer, **options | {"max_length": limit})
        self.uses_pixels = self._plain.uses_pixels and processor.takes_images

    @classmethod
    def read_options(cls, cfg: CfgNode) -> dict[str, Any]:
        return MaskedLM.from_config(cfg)

    def for_prediction(self) -> Self:
        """Return the form that fills in a text's own mask tokens."""
        return changed(self, _plain=self._plain.for_prediction())

    def encode(self, sample: Sample, rng: Generator) -> dict[str, Any]:
        image = {} if sample.image is None else self.processor(sample.image)
        return self._plain.encode(sample, rng) | {"image": image}

    def collate(self, items: list[dict[str, Any]]) -> Batch:
        inputs = self.processor.join([item["image"] for item in items]) | self._plain.collate(items)
        return {"inputs": inputs, "labels": inputs["labels"]}

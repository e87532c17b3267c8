"""Classification with a dual encoder, by the texts of the classes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from uniloader.modeling.contrastive import similarities
from uniloader.modeling.huggingface.objective import Losses
from uniloader.modeling.huggingface.retrieval import (
    DualEncoderObjective,
    embed_images,
    embed_texts,
    scale_and_bias,
    text_inputs,
)
from uniloader.structures import Batch

_TEXTS_AT_ONCE = 256


class ZeroShotObjective(DualEncoderObjective):
    """A class is the mean of its texts' unit vectors, scaled to length 1, as in CLIP's paper."""

    _kept: tuple[Tensor, Tensor] | None = None
    """The ids of the texts that were embedded last, and their classes' vectors."""

    def losses(self, network: Any, batch: Batch) -> Losses:
        inputs, labels = batch["inputs"], batch["labels"]
        logits = _logits(network, inputs, _embed_classes(network, inputs, len(self.task.class_names)))
        return {
            "loss_classification": (functional.cross_entropy(logits, labels, reduction="sum"), len(labels))
        }

    def predict(self, network: Any, batch: Batch) -> dict[str, Any]:
        inputs, ids = batch["inputs"], batch["inputs"]["input_ids"]
        if self._kept is None or not (self._kept[0].device == ids.device and torch.equal(self._kept[0], ids)):
            self._kept = ids.clone(), _embed_classes(network, inputs, len(batch["class_names"]))
        return {"class_scores": _logits(network, inputs, self._kept[1])}

    def forget(self) -> None:
        self._kept = None


def _embed_classes(network: Any, inputs: Mapping[str, Any], count: int) -> Tensor:
    texts = text_inputs(inputs)
    chunks = zip(*(values.split(_TEXTS_AT_ONCE) for values in texts.values()), strict=True)
    vectors = torch.cat([embed_texts(network, dict(zip(texts, chunk, strict=True))) for chunk in chunks])
    return functional.normalize(vectors.unflatten(0, (count, -1)).mean(1), dim=-1)


def _logits(network: Any, inputs: Mapping[str, Any], classes: Tensor) -> Tensor:
    scale, bias = scale_and_bias(network)
    return scale * similarities(embed_images(network, inputs), classes) + (0 if bias is None else bias)

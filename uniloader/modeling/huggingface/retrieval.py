"""Retrieval with a dual encoder of the CLIP or the SigLIP family."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional

from uniloader.modeling.contrastive import Pairs
from uniloader.modeling.huggingface.objective import Losses, Objective
from uniloader.structures import Batch

_OF_TEXTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


class DualEncoderObjective(Objective):
    """The base of the objectives that embed images and texts apart."""

    auto_class, auto_mapping = "AutoModel", "MODEL_MAPPING"
    needs = "a dual encoder, such as CLIP or SigLIP"

    def is_served_by(self, network: Any) -> bool:
        parts = ("get_image_features", "get_text_features", "logit_scale")
        return all(hasattr(network, part) for part in parts)

    def prepare(self, network: Any, new_weights: set[str]) -> list[str]:
        text, processor = getattr(network, "text_model", None), self.task.processor
        # With this id OpenAI's CLIP takes a text's highest id for its end, and an added token's is higher.
        if processor.add_tokens and text is not None and getattr(text, "eos_token_id", None) == 2:
            text.eos_token_id = text.config.eos_token_id = processor.tokenizer.suffix_ids[-1]
        return []


class RetrievalObjective(DualEncoderObjective):
    """The model's own loss, sigmoid if it has a `logit_bias` and else softmax, over the global batch."""

    def losses(self, network: Any, batch: Batch) -> Losses:
        images, texts = self.predict(network, batch).values()
        pairs = Pairs(images, texts, batch["group_ids"])
        scale, bias = scale_and_bias(network)
        loss = pairs.softmax_loss(scale) if bias is None else pairs.sigmoid_loss(scale, bias)
        return {"loss_retrieval": (loss, len(batch["group_ids"]))}

    def predict(self, network: Any, batch: Batch) -> dict[str, Any]:
        inputs = batch["inputs"]
        return {
            "image_embeddings": embed_images(network, inputs),
            "text_embeddings": embed_texts(network, text_inputs(inputs)),
        }


def text_inputs(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return those of the `inputs` that go to the text encoder."""
    return {name: value for name, value in inputs.items() if name in _OF_TEXTS}


def embed_texts(network: Any, texts: Mapping[str, Tensor]) -> Tensor:
    """Return a float32 unit vector for each of the `texts`, as `text_inputs` gives them."""
    return functional.normalize(network.get_text_features(**texts).pooler_output.float(), dim=-1)


def embed_images(network: Any, inputs: Mapping[str, Any]) -> Tensor:
    """Return a float32 unit vector for each image among the `inputs`."""
    images = {name: value for name, value in inputs.items() if name not in (*_OF_TEXTS, "return_loss")}
    return functional.normalize(network.get_image_features(**images).pooler_output.float(), dim=-1)


def scale_and_bias(network: Any) -> tuple[Tensor, Tensor | None]:
    """Return what turns a similarity into a logit. Only the SigLIP family has a bias."""
    bias = getattr(network, "logit_bias", None)
    return network.logit_scale.float().exp(), None if bias is None else bias.float()

"""Captioning with an image-to-text model, be it a decoder or an encoder-decoder."""

import copy
import inspect
from typing import Any

from torch import Tensor
from torch.nn import functional

from uniloader.modeling.huggingface.objective import Losses, Objective
from uniloader.structures import IGNORE_LABEL, Batch
from uniloader.utils.errors import ConfigError, nearest

_DEFAULT_NEW_TOKENS = 64


class CaptionObjective(Objective):
    """The cross-entropy of the labelled tokens, and `generate`, which by default does not sample.

    The model's own loss is not used, as it is a mean, and some versions of transformers shift labels twice.
    """

    auto_class, auto_mapping = "AutoModelForImageTextToText", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"
    needs = "an image-to-text model, such as SmolVLM or BLIP"

    def prepare(self, network: Any, new_weights: set[str]) -> list[str]:
        from transformers import GenerationConfig, GenerationMixin

        self._settings = settings = {"do_sample": False, **self.task.generate}
        published = network.generation_config
        if "max_length" not in settings:  # the model's own would count the image's tokens
            settings.setdefault("max_new_tokens", published.max_new_tokens or _DEFAULT_NEW_TOKENS)
        known = {*vars(GenerationConfig()), *vars(published)}
        for name in settings.keys() - known - inspect.signature(GenerationMixin.generate).parameters.keys():
            hint = f"Did you mean {near.upper()}?" if (near := nearest(name, known)) else "Remove it."
            raise ConfigError(f"GENERATE has {name.upper()}, which generate does not take. {hint}")
        try:
            copy.deepcopy(published).update(**settings)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"transformers refuses GENERATE ({error}).") from error
        if (settings.get("num_return_sequences") or 1) > 1:
            raise ConfigError("an image gets one caption. Remove NUM_RETURN_SEQUENCES from GENERATE.")
        return []

    def losses(self, network: Any, batch: Batch) -> Losses:
        # With the labels, from which an encoder-decoder makes its decoder's input.
        labels, logits = batch["inputs"]["labels"], network(**batch["inputs"]).logits
        if not network.config.is_encoder_decoder:  # GIT's logits start with those of the image
            labels, logits = labels[:, 1:], logits[:, -labels.shape[1] : -1]
        scored = labels != IGNORE_LABEL
        loss = functional.cross_entropy(logits[scored].float(), labels[scored], reduction="sum")
        return {"loss_caption": (loss, scored.sum())}

    def predict(self, network: Any, batch: Batch) -> dict[str, Any]:
        from transformers import LogitsProcessorList

        tokenizer, start = self.task.processor.own_tokenizer, _FirstNewToken()
        arguments = {**batch["inputs"], **self._settings}
        if "input_ids" in arguments:  # BLIP writes into them
            arguments["input_ids"] = arguments["input_ids"].clone()
        if arguments.get("stop_strings"):
            arguments["tokenizer"] = tokenizer
        arguments["logits_processor"] = LogitsProcessorList([*arguments.get("logits_processor", ()), start])
        # A sharded model is gathered to be evaluated, so no rank need wait for another's tokens.
        ids = network.generate(**{**arguments, "return_dict_in_generate": False, "synced_gpus": False})
        texts = tokenizer.batch_decode(ids[:, start.position :], skip_special_tokens=True)
        return {"captions": [text.strip() for text in texts]}

    def before_export(self, network: Any) -> None:
        config = network.generation_config
        if not self._settings["do_sample"]:  # transformers saves no options of sampling without it
            config.temperature = config.top_k = config.top_p = config.min_p = config.typical_p = None
        config.update(**self._settings)
        config._from_model_config = False  # or `from_pretrained` may rebuild it from the model's config


class _FirstNewToken:
    """A logits processor that notes where generation begins. Models repeat all, part or none of a prompt."""

    position: int | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.position is None:
            self.position = input_ids.shape[1]
        return scores

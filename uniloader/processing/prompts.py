"""The inputs with which a model answers a prompt about an image, and those from which it learns to."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch

from uniloader.processing.chat import ChatEncoder
from uniloader.processing.chat_template import turn
from uniloader.processing.conversation import Conversation, Video, videos_of
from uniloader.processing.huggingface import HuggingFaceProcessor, Inputs, has_a_value_per_token
from uniloader.processing.literal_text import LiteralText
from uniloader.processing.media_tokens import MediaTokens
from uniloader.structures import IGNORE_LABEL, Sample
from uniloader.structures.messages import text_part, with_media_placed
from uniloader.text.encoding import characters_for
from uniloader.utils.errors import ConfigError
from uniloader.utils.logs import get_logger

logger = get_logger(__name__)

QUESTION = "{question}"
"""In a prompt, the place of the record's question."""


class Prompter(Protocol):
    """Lays out a sample's image, a prompt with any `question` in it, and an answer, as a model expects."""

    stop_id: int | None
    """The token with which a template ends the answer."""
    media_tokens: MediaTokens

    def to_generate(self, sample: Sample, question: str | None = None) -> Inputs:
        """Return the arguments of `generate`."""

    def to_train(
        self, sample: Sample, answer: str, max_length: int | None, question: str | None = None
    ) -> Inputs:
        """Return the arguments of `forward`, with `labels` for the answer and its end.

        `max_length` limits the answer's own tokens; by default the model's limit does.
        """

    def count(self, sample: Sample, answer: str, max_length: int | None, question: str | None = None) -> int:
        """Return the most tokens that `to_train` gives. Of the pixels it uses only the shapes."""


def has_chat_template(processor: HuggingFaceProcessor) -> bool:
    """Whether it has a template for turns with images. One that only its tokenizer has may be for text."""
    own, tokenizer = processor.processor, processor.own_tokenizer
    if own is tokenizer:
        return False
    marker = getattr(own, "image_token", None)
    return bool(
        getattr(own, "chat_template", None) or (marker and str(marker) in str(tokenizer.chat_template))
    )


def prompter_for(processor: HuggingFaceProcessor, prompt: str) -> Prompter:
    """Return the prompter that suits the processor."""
    return (ChatPrompter if has_chat_template(processor) else PlainPrompter)(processor, prompt)


def _filler(question: str | None) -> Callable[[str], str]:
    return lambda prompt: prompt if question is None else prompt.replace(QUESTION, question)


class ChatPrompter:
    """A `Prompter` that makes a conversation of one exchange. Media go first, or at the prompt's markers."""

    def __init__(self, processor: HuggingFaceProcessor, prompt: str) -> None:
        self._processor, self._encoder, self._prompt = processor, ChatEncoder(processor, "last"), prompt
        self.stop_id: int | None = self._encoder.stop_id
        self.media_tokens = self._encoder.media_tokens

    def to_generate(self, sample: Sample, question: str | None = None) -> Inputs:
        return self._encoder.to_generate(self._asking(sample, question))

    def to_train(
        self, sample: Sample, answer: str, max_length: int | None, question: str | None = None
    ) -> Inputs:
        with_answer, kept = self._exchange(sample, answer, max_length, question)
        inputs = self._encoder.to_train(with_answer(kept)).inputs
        surplus = inputs["input_ids"].shape[1] - self._processor.max_length
        return self._encoder.to_train(with_answer(max(1, kept - surplus))).inputs if surplus > 0 else inputs

    def count(self, sample: Sample, answer: str, max_length: int | None, question: str | None = None) -> int:
        with_answer, kept = self._exchange(sample, answer, max_length, question)
        return self._encoder.count(with_answer(kept))

    def _exchange(
        self, sample: Sample, answer: str, max_length: int | None, question: str | None
    ) -> tuple[Callable[[int], Conversation], int]:
        """What gives the conversation with so many of the answer's tokens, and how many it may have."""
        asking, limit = self._asking(sample, question), self._processor.max_length
        answer = answer[: characters_for(min(max_length or limit, limit))].strip()
        options = {"add_special_tokens": False, "split_special_tokens": True, "return_offsets_mapping": True}
        offsets = self._processor.own_tokenizer(answer, verbose=False, **options)["offset_mapping"]

        def with_answer(tokens: int) -> Conversation:
            kept = answer[: offsets[tokens][0]].rstrip() if tokens < len(offsets) else answer
            return replace(asking, messages=[*asking.messages, turn("assistant", kept)])

        return with_answer, min(len(offsets), max_length or limit)

    def _asking(self, sample: Sample, question: str | None) -> Conversation:
        # The question is filled in last, so that a marker in it stays text.
        bare = {"role": "user", "content": [text_part(self._prompt)] if self._prompt else []}
        (placed,), fill = with_media_placed([bare], len(sample.images), len(sample.videos)), _filler(question)
        parts = [text_part(fill(part["text"])) if "text" in part else part for part in placed["content"]]
        return Conversation([{**placed, "content": parts}], sample.images, videos_of(sample))


class PlainPrompter:
    """A `Prompter` for a model with no chat template.

    Training extends the very inputs that generation starts from, so the two cannot differ.
    """

    stop_id: int | None = None

    def __init__(self, processor: HuggingFaceProcessor, prompt: str) -> None:
        self.processor, self._tokenizer = processor, processor.own_tokenizer
        own, config = processor.processor, processor.config
        configs = (config, getattr(config, "text_config", None))
        self._has_own_decoder = any(getattr(part, "is_encoder_decoder", False) for part in configs)
        self._has_own_decoder |= config is None and own is self._tokenizer  # no processor joins the two
        # BLIP's generate puts a token of its own first, and drops the last.
        self._blip_start = config.text_config.bos_token_id if config and config.model_type == "blip" else None
        self._literal = LiteralText(processor)
        adds_marker = hasattr(own, "num_query_tokens")  # BLIP-2 and its like, but only to a text
        marker = "" if adds_marker else getattr(own, "image_token", None) or ""
        self._text, self._before = f"{marker}{prompt}", " " if prompt else ""
        if config is None and not marker:
            logger.warning(
                "%s has no config.json, so captions are laid out for %s. If that is wrong, or the model "
                "is BLIP, set PROCESSOR.PATH to the model's own folder.",
                processor.path,
                "an encoder-decoder" if self._has_own_decoder else "a decoder",
            )
        if not (self._text or adds_marker or self._has_own_decoder or processor.tokenizer.prefix_ids):
            # The caption's first token is predicted from the one before.
            self._text = self._tokenizer.bos_token or self._tokenizer.eos_token or "\n"
        self._needs_text = bool(self._text) or adds_marker
        self._has_image_tokens = bool(marker) or adds_marker
        self.media_tokens = MediaTokens(processor, self._added_tokens)

    def to_generate(self, sample: Sample, question: str | None = None) -> Inputs:
        if not self._needs_text:
            return self.processor(sample.image)
        text = self._asking(question)
        if self._has_own_decoder or self._blip_start is not None:
            return self._with_own_start(self._literal.unwedged(self.processor(sample.image, text), text))
        inputs = self._unended(sample.image, text)
        inputs.pop("labels", None)
        return inputs

    def to_train(
        self, sample: Sample, answer: str, max_length: int | None, question: str | None = None
    ) -> Inputs:
        room = min(max_length or self.processor.max_length, self.processor.max_length)
        answer = answer[: characters_for(room)].strip()
        start, end = self.processor.tokenizer.prefix_ids, self.processor.tokenizer.suffix_ids
        if self._has_own_decoder:
            ids = self._ids(answer, split_special_tokens=True)[: room - len(start) - len(end)]
            return self.to_generate(sample, question) | {"labels": torch.tensor([[*start, *ids, *end]])}
        inputs = self._unended(sample.image, text := self._asking(question))
        given = inputs["input_ids"].shape[1]
        left = max(1, self.processor.max_length - given - len(end))
        learnt = [*self._answer_ids(text, answer)[: min(room, left)], *end]
        # A processor that makes labels marks the prompt, which its model reads in both directions.
        marks_answer = inputs.pop("labels", None) is not None
        for name in [name for name in inputs if has_a_value_per_token(inputs, name)]:
            tail = inputs[name][:, -1:].repeat_interleave(len(learnt), 1)
            if name == "input_ids":
                tail = torch.tensor([learnt])
            elif name.endswith("token_type_ids"):
                tail.fill_(marks_answer and name == "token_type_ids")
            inputs[name] = torch.cat([inputs[name], tail], 1)
        inputs["labels"] = torch.tensor([[IGNORE_LABEL] * given + learnt])
        return self._with_own_start(inputs)

    def count(self, sample: Sample, answer: str, max_length: int | None, question: str | None = None) -> int:
        room = min(max_length or self.processor.max_length, self.processor.max_length)
        text = self._asking(question)
        learnt = min(room, len(self._answer_ids(text, answer[: characters_for(room)].strip())))
        given = self.processor.count(text) + self.media_tokens([sample.image])
        return given + learnt + len(self.processor.tokenizer.suffix_ids)

    def _added_tokens(self, images: list[Any], videos: list[Video]) -> int:
        if not self._has_image_tokens:
            return len(self.processor.tokenizer.prefix_ids)
        return int(self._unended(images[0], self._text)["input_ids"].shape[1]) - self.processor.count(
            self._text
        )

    def _asking(self, question: str | None) -> str:
        return _filler(self._literal.wedged(question))(self._text)

    def _unended(self, image: Any, text: str) -> Inputs:
        inputs = self.processor(image, text)
        if "input_ids" not in inputs:
            raise ConfigError(
                f"{self.processor.path} has no config.json, which tells how its model reads a text. Set "
                "PROCESSOR.PATH to the model's own folder."
            )
        return self._literal.unwedged(self.processor.unended(inputs, text), text)

    def _with_own_start(self, inputs: Inputs) -> Inputs:
        if self._blip_start is not None:
            inputs["input_ids"][:, 0] = self._blip_start
        return inputs

    def _answer_ids(self, text: str, answer: str) -> list[int]:
        """As they come after the prompt in one text, unless that would merge tokens or make special ones."""
        given, whole = self._ids(text), self._ids(text + self._before + answer)
        if whole[: len(given)] == given and self._literal.wedged(answer) == answer:
            return whole[len(given) :]
        return self._ids(self._before + answer, split_special_tokens=True)

    def _ids(self, text: str, **options: Any) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]

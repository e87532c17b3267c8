"""Learning from conversations."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from numpy.random import Generator

from uniloader.config import TASKS, configurable
from uniloader.processing import HuggingFaceProcessor
from uniloader.processing.answer_spans import is_answer
from uniloader.processing.chat import ChatEncoder, LossOn
from uniloader.processing.conversation import Conversation
from uniloader.structures import Batch, Sample
from uniloader.tasks.base import changed
from uniloader.tasks.caption import generation_options
from uniloader.tasks.processed.base import GeneratingTask
from uniloader.utils.errors import ConfigError, DataError


@TASKS.register(built_in=True)
class Chat(GeneratingTask):
    """Trains a chat model on `messages`, with any number of images and videos, by its own template.

    It needs a processor. The batch has `inputs` with their `labels`, and `whole_lengths`, the tokens that
    each conversation has without `max_length`. A turn with `loss: false` or `weight: 0` has no labels.

    Args:
        loss_on: Train on the `assistant`'s turns, on the `last` of them, or on `all` tokens but the media's.
        max_length: The most tokens. A longer conversation ends with the last answer that fits.
        keep_tokens: Special tokens that the data spells on purpose, such as those around a box.
        generate: The arguments of the model's generation, for a predictor and an export.
    """

    objective = "Chat"
    requires = ("messages",)
    single_image = False
    default_evaluator = "ChatEvaluator"
    _replies = False

    @configurable
    def __init__(
        self,
        processor: HuggingFaceProcessor,
        loss_on: LossOn = "assistant",
        max_length: int | None = None,
        keep_tokens: Sequence[str] = (),
        generate: Mapping[str, Any] | None = None,
    ) -> None:
        if max_length is not None and max_length < 1:
            raise ConfigError(f"MAX_LENGTH is {max_length}. Give 1 or more, or remove it.")
        self.processor, self.max_length, self.generate = processor, max_length, generation_options(generate)
        self._encoder = ChatEncoder(processor, loss_on, max_length, keep_tokens)
        self.stop_id, self._media_tokens = self._encoder.stop_id, self._encoder.media_tokens

    def within(self, tokens: int) -> Self:
        return changed(super().within(tokens), _encoder=self._encoder.within(tokens))

    def count_tokens(self, sample: Sample, rng: Generator) -> int:
        return self._encoder.count(Conversation.of(sample))

    def for_prediction(self) -> Self:
        """Return the form that asks for the next answer, in place of any with which a conversation ends."""
        return changed(self, _replies=True)

    def encode(self, sample: Sample, rng: Generator) -> dict[str, Any]:
        conversation = Conversation.of(sample)
        if not self._replies:
            return self._encoder.to_train(conversation)._asdict()
        turns = len(conversation.messages) - is_answer(conversation.messages[-1])
        if not turns:
            raise DataError("it has only an answer. Give it a question.")
        return {"inputs": self._encoder.to_generate(conversation.first(turns))}

    def collate(self, items: list[dict[str, Any]]) -> Batch:
        batch = super().collate(items)
        return (
            batch
            if self._replies
            else batch | {"whole_lengths": torch.tensor([i["whole_length"] for i in items])}
        )

"""The inputs with which a model answers a prompt about an image, and those from which it learns to."""

from typing import Any

import torch

from uniloader.processing.huggingface import HuggingFaceProcessor, Inputs, has_a_value_per_token
from uniloader.structures import IGNORE_LABEL
from uniloader.text.encoding import characters_for
from uniloader.utils.errors import ConfigError
from uniloader.utils.logs import get_logger

logger = get_logger(__name__)

_ANSWER = "Zq7answer"  # no template writes or changes this


class Prompter:
    """Lays out an image, a `prompt` and an answer as a model expects them: by its chat template, if any.

    Training extends the very inputs that generation starts from, so the two cannot differ.
    """

    def __init__(self, processor: HuggingFaceProcessor, prompt: str) -> None:
        self.processor, self._tokenizer = processor, processor.own_tokenizer
        own, config = processor.processor, processor.config
        configs = (config, getattr(config, "text_config", None))
        self._has_own_decoder = any(getattr(part, "is_encoder_decoder", False) for part in configs)
        self._has_own_decoder |= config is None and own is self._tokenizer  # no processor joins the two
        # BLIP's generate puts a token of its own first, and drops the last.
        self._blip_start = config.text_config.bos_token_id if config and config.model_type == "blip" else None
        added = self._tokenizer.added_tokens_decoder
        self._special = {token.content for token in added.values() if token.special}
        self._options: dict[str, Any] = {}
        adds_marker = hasattr(own, "num_query_tokens")  # BLIP-2 and its like, but only to a text
        if has_chat_template(processor):
            self._text, self._before, after = self._by_template(prompt)
            if self._tokenizer.bos_token and self._text.startswith(self._tokenizer.bos_token):
                self._options["add_special_tokens"] = False  # as in transformers' apply_chat_template
        else:
            marker = "" if adds_marker else getattr(own, "image_token", None) or ""
            self._text, self._before, after = f"{marker}{prompt}", " " if prompt else "", ""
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
        self._prompt_ids = self._ids(self._text)
        # The end token is learnt, and what follows it is not. Without one a model would never learn to stop.
        tail = self._ids(after)
        ends = {token for token in added if added[token].content.strip()}
        ends -= {self._tokenizer.unk_token_id} - {self._tokenizer.eos_token_id}
        end = next((n for n, token in enumerate(tail, 1) if token in ends), 0)
        self._end, self._unlearnt = (tail[:end], tail[end:]) if end else (processor.tokenizer.suffix_ids, [])

    def to_generate(self, image: Any) -> Inputs:
        """Return the arguments of `generate`."""
        if not self._needs_text:
            return self.processor(image)
        if self._has_own_decoder or self._blip_start is not None:
            return self._with_own_start(self.processor(image, self._text, **self._options))
        inputs = self._unended(image)
        inputs.pop("labels", None)
        return inputs

    def to_train(self, image: Any, answer: str, max_length: int | None) -> Inputs:
        """Return the arguments of `forward`, with `labels` for the answer and its end.

        `max_length` limits the answer's own tokens; by default the model's limit does.
        """
        room = min(max_length or self.processor.max_length, self.processor.max_length)
        answer = answer[: characters_for(room)].strip()
        if self._has_own_decoder:
            ends = self.processor.tokenizer.prefix_ids, self.processor.tokenizer.suffix_ids
            ids = self._ids(answer, split_special_tokens=True)[: room - sum(map(len, ends))]
            return self.to_generate(image) | {"labels": torch.tensor([[*ends[0], *ids, *ends[1]]])}
        inputs = self._unended(image)
        end, unlearnt = self._end, self._unlearnt
        given = inputs["input_ids"].shape[1]
        left = max(1, self.processor.max_length - given - len(end) - len(unlearnt))
        learnt = [*self._answer_ids(answer)[: min(room, left)], *end]
        added = len(learnt) + len(unlearnt)
        # A processor that makes labels marks the prompt, which its model reads in both directions.
        marks_answer = inputs.pop("labels", None) is not None
        for name in [name for name in inputs if has_a_value_per_token(inputs, name)]:
            tail = inputs[name][:, -1:].repeat_interleave(added, 1)
            if name == "input_ids":
                tail = torch.tensor([learnt + unlearnt])
            elif name.endswith("token_type_ids"):
                tail.fill_(marks_answer and name == "token_type_ids")
            inputs[name] = torch.cat([inputs[name], tail], 1)
        inputs["labels"] = torch.tensor([[IGNORE_LABEL] * given + learnt + [IGNORE_LABEL] * len(unlearnt)])
        return self._with_own_start(inputs)

    def _unended(self, image: Any) -> Inputs:
        """The prompt's inputs, less the end token that a tokenizer such as BERT's puts after any text."""
        inputs = self.processor(image, self._text, **self._options)
        if "input_ids" not in inputs:
            raise ConfigError(
                f"{self.processor.path} has no config.json, which tells how its model reads a text. Set "
                "PROCESSOR.PATH to the model's own folder."
            )
        end = self.processor.tokenizer.suffix_ids
        ends_so = end and inputs["input_ids"][0, -len(end) :].tolist() == end
        if ends_so and self._prompt_ids[-len(end) :] != end:
            per_token = [name for name in inputs if has_a_value_per_token(inputs, name)]
            inputs |= {name: inputs[name][:, : -len(end)] for name in per_token}
        return inputs

    def _with_own_start(self, inputs: Inputs) -> Inputs:
        if self._blip_start is not None:
            inputs["input_ids"][:, 0] = self._blip_start
        return inputs

    def _answer_ids(self, answer: str) -> list[int]:
        """As they come after the prompt in one text, unless that would merge tokens or make special ones."""
        whole, given = self._ids(self._text + self._before + answer), len(self._prompt_ids)
        if whole[:given] == self._prompt_ids and not any(token in answer for token in self._special):
            return whole[given:]
        before = self._before.rstrip(" ")
        return self._ids(before) + self._ids(self._before[len(before) :] + answer, split_special_tokens=True)

    def _by_template(self, prompt: str) -> tuple[str, str, str]:
        """The prompt's text, and what the template writes before and after an answer to it."""
        render = self.processor.processor.apply_chat_template
        question = [{"type": "image"}, *([{"type": "text", "text": prompt}] if prompt else [])]
        turns = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": [{"type": "text", "text": _ANSWER}]},
        ]
        asked, answered = render(turns[:1], add_generation_prompt=True), render(turns)
        before, found, after = answered.removeprefix(asked).partition(_ANSWER)
        if not (found and answered.startswith(asked)):
            raise ConfigError(
                f"the chat template of {self.processor.path} does not write an answer after its own prompt "
                "for one. Give another, as PROCESSOR.OPTIONS.chat_template."
            )
        return asked, before, after

    def _ids(self, text: str, **options: Any) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]


def has_chat_template(processor: HuggingFaceProcessor) -> bool:
    """Whether it has a template for turns with images. One that only its tokenizer has is for text."""
    own = processor.processor
    return own is not processor.own_tokenizer and bool(getattr(own, "chat_template", None))

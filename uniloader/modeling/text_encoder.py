"""A transformers model as the text encoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from uniloader.structures import Tokenizer
from uniloader.structures.host_copies import on_host
from uniloader.utils.errors import ConfigError, suggest

_SMALL_BERT = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 256,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_TAKE_A_READY_MASK = ("bert", "distilbert", "electra", "roberta", "xlm-roberta")


class TextEncoder(nn.Module):
    """Turns (B, L) ids into (B, L, `dim`) vectors."""

    def __init__(self, name: str, pretrained: bool, options: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        super().__init__()
        try:
            model = _create_model(name, pretrained, options, tokenizer)
        except ConfigError:
            raise
        except (OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise ConfigError(
                f"cannot create the text encoder {name or 'of the default model'} ({reason}). Check "
                "TEXT_OPTIONS, and that TEXT_ENCODER is a folder or a hub name that can be reached."
            ) from error
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler = None
        self.model.train()  # from_pretrained leaves it in eval mode
        self.dim: int = model.config.hidden_size
        self._pretrained_name = name if pretrained else ""
        self._max_length = getattr(model.config, "max_position_embeddings", None)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the last layer's vector for each token."""
        if self._max_length and input_ids.shape[1] > self._max_length:
            raise ConfigError(
                f"a text has {input_ids.shape[1]} tokens, but the text encoder takes {self._max_length}. "
                "Lower the task's MAX_LENGTH."
            )
        return self.model(input_ids=input_ids, attention_mask=self._ready(attention_mask)).last_hidden_state

    def _ready(self, mask: Tensor | None) -> Tensor | None:
        """The mask that transformers would make, for which it waits for the GPU to tell of any padding."""
        config = self.model.config
        is_known = config.model_type in _TAKE_A_READY_MASK and config._attn_implementation == "sdpa"
        if not is_known or getattr(config, "is_decoder", False) or mask is None or mask.ndim != 2:
            return mask
        return None if on_host(mask).all() else mask.bool()[:, None, None].expand(-1, -1, mask.shape[1], -1)

    def new_word_classifier(self) -> nn.Module:
        """Return a module from vectors to token logits. It shares no weights, so it can be sharded alone."""
        import transformers

        config = self.model.config
        has_own = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
        if self._pretrained_name and has_own:
            whole = transformers.AutoModelForMaskedLM.from_pretrained(
                self._pretrained_name, config=config, dtype=torch.float32
            )
            parts = [name for name, _ in whole.named_children() if name != whole.base_model_prefix]
            if parts in (["cls"], ["lm_head"]):  # other architectures spread it over several modules
                return whole.get_submodule(parts[0]).train()
        vectors = self.model.get_input_embeddings().weight.detach()
        count, width = vectors.shape
        words = nn.Linear(width, count)
        words.weight = nn.Parameter(vectors.clone())
        return nn.Sequential(nn.Linear(self.dim, width), nn.GELU(), nn.LayerNorm(width), words)


def _create_model(name: str, pretrained: bool, options: Mapping[str, Any], tokenizer: Tokenizer) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name) if name else transformers.BertConfig(**_SMALL_BERT)
    for option, value in options.items():
        if not hasattr(config, option):
            hint = suggest(option, config.to_dict())
            raise ConfigError(f"TEXT_OPTIONS has {option}, which this encoder does not know. {hint}")
        setattr(config, option, value)
    if not (name and pretrained):
        config.vocab_size, config.pad_token_id = tokenizer.vocab_size, tokenizer.pad_id
        return transformers.AutoModel.from_config(config, dtype=torch.float32)
    if tokenizer.vocab_size > config.vocab_size:
        raise ConfigError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, but the text encoder {name} knows only "
            f"{config.vocab_size}. Set TOKENIZER.PATH to the encoder's own."
        )
    return transformers.AutoModel.from_pretrained(name, config=config, dtype=torch.float32)

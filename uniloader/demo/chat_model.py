"""A tiny LLaVA with random weights, with its tokenizer, processor and chat template."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

_PAD, _START, _END, _IMAGE = "<|pad|>", "<|start|>", "<|end|>", "<image>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_IMAGE_SIZE, _PATCH_SIZE = 16, 8
_LAYER = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
# The usual values suit wide models and long texts, and these a model of 64 channels on some 50 tokens.
_DECODER = {"initializer_range": 0.09, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
# The background becomes about 0, and the shapes do not drown the patches' position embeddings.
_PIXEL_SCALE = {"image_mean": [0.16] * 3, "image_std": [1.0] * 3}


def save_chat_model(folder: Path, texts: Iterable[str], seed: int) -> None:
    """Write what `from_pretrained` loads. The tokenizer has a token for each word of `texts`."""
    import transformers as hf

    tokenizer = _tokenizer(texts)
    ids = {"pad_token_id": _PAD, "bos_token_id": _START, "eos_token_id": _END}
    text = {name: tokenizer.convert_tokens_to_ids(token) for name, token in ids.items()}
    text |= {"vocab_size": len(tokenizer), "num_hidden_layers": 2}
    vision = {"image_size": _IMAGE_SIZE, "patch_size": _PATCH_SIZE, "num_hidden_layers": 1}
    config = hf.LlavaConfig(
        text_config={"model_type": "llama", **_LAYER, **_DECODER, **text},
        vision_config={"model_type": "clip_vision_model", **_LAYER, **vision},
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    square = {"height": _IMAGE_SIZE, "width": _IMAGE_SIZE}
    hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": _IMAGE_SIZE}, crop_size=square, **_PIXEL_SCALE),
        tokenizer,
        patch_size=_PATCH_SIZE,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_CHAT_TEMPLATE,
    ).save_pretrained(folder)


def _tokenizer(texts: Iterable[str]) -> Any:
    """Byte-level BPE, so that it also encodes words that it has not seen."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=[_PAD, _START, _END, _IMAGE],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sorted({"user", "assistant", *texts}), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=_PAD,
        eos_token=_END,
        extra_special_tokens={"image_token": _IMAGE},
        model_input_names=["input_ids", "attention_mask"],
    )

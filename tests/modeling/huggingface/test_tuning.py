"""What trains."""

import shutil

import pytest
import torch
import transformers as hf

from tests.modeling.huggingface.runs import (
    LORA,
    config,
    evaluation_batch,
    mean_loss,
    model_of,
    train_batch,
    trainable,
)
from uniloader import ConfigError


def test_a_frozen_part_gets_no_lora(tiny, tmp_path):
    names = trainable(
        model_of(config(tmp_path, tiny("clip"), "Retrieval", {"FREEZE": "vision_model", "LORA": LORA}))
    )
    assert len(names) == 4 and all(name.startswith("model.text_model.") and "lora_" in name for name in names)


def test_lora_needs_no_targets_on_a_model_that_peft_does_not_know(tiny, tmp_path):
    names = trainable(model_of(config(tmp_path, tiny("siglip"), "Retrieval", {"LORA": {}})))
    assert len(names) == 8 and {name.split(".")[-4] for name in names} == {"q_proj", "v_proj"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"FREEZE": ["vision"]}, "MODEL.FREEZE.*no weights under vision. Did you mean vision_model"),
        ({"FREEZE": ["final_layer_norm"]}, "Did you mean text_model.final_layer_norm"),
        ({"LORA": {"TARGET_MODULES": ["q_proj", "value"]}}, "MODEL.LORA.*has value, but"),
        ({"LORA": {"TARGET_MODULES": ".*nothing"}}, "linear layers are .*q_proj"),
        ({"LORA": {**LORA, "MODULES_TO_SAVE": ["head"]}}, "MODULES_TO_SAVE has head"),
        ({"LORA": {**LORA, "ALPHA": 4}}, "Did you mean LORA_ALPHA"),
        ({"LORA": LORA, "FREEZE": ["text_model", "vision_model"]}, "FREEZE covers every"),
        ({"OPTIONS": {"attn_implementaton": "eager"}}, "attn_implementaton"),
        ({"DTYPE": "bf16"}, "MODEL.DTYPE.*one of float32"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(tiny, tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        model_of(config(tmp_path, tiny("clip"), "Retrieval", options))


@pytest.mark.parametrize(
    ("kind", "options", "part"),
    [
        ("Retrieval", {"ADD_TOKENS": ["<new>"], "FREEZE": ["text_model"]}, "token_embedding"),
        ("Classification", {"FREEZE": ["classifier"]}, "classifier.weight"),
    ],
)
def test_what_is_new_cannot_be_frozen(tiny, tmp_path, kind, options, part):
    with pytest.raises(ConfigError, match=f"{part} would stay random"):
        model_of(config(tmp_path, tiny("siglip"), kind, options))


def test_weights_of_float16_train_only_through_lora(tiny, tmp_path):
    cfg = config(tmp_path, tiny("clip"), "Retrieval", {"DTYPE": "float16"})
    with pytest.raises(ConfigError, match="SOLVER.PRECISION"):
        model_of(cfg)("t", train_batch(cfg))
    cfg.MODEL.LORA = LORA
    assert mean_loss(model_of(cfg), train_batch(cfg)).isfinite()


def test_gradient_checkpointing_computes_the_same_gradient_twice_over(tiny, tmp_path):
    gradients, calls = [], []
    for checkpointing in (False, True):
        options = {
            "LORA": LORA,
            "GRADIENT_CHECKPOINTING": checkpointing,
            "OPTIONS": {"attn_implementation": "eager"},
        }
        cfg = config(tmp_path, tiny("llava"), "Caption", options)
        model = model_of(cfg).train()
        assert model.model.config._attn_implementation == "eager"
        attention = model.model.model.language_model.layers[0].self_attn
        attention.register_forward_pre_hook(lambda *_, own=checkpointing: calls.append(own))
        mean_loss(model, train_batch(cfg)).backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    assert calls == [False, True, True]
    assert all(gradient.any() for name, gradient in gradients[1].items() if "lora_B" in name)
    torch.testing.assert_close(*gradients)


def test_a_text_with_an_added_token_is_still_read_at_its_end(tiny, tmp_path):
    if not isinstance(hf.AutoModel.from_pretrained(tiny("clip")).text_model, hf.PreTrainedModel):
        pytest.skip("this transformers cannot resize CLIP's embeddings")
    folder = shutil.copytree(tiny("clip"), tmp_path / "model")
    legacy = hf.AutoConfig.from_pretrained(folder)
    legacy.text_config.eos_token_id = 2  # as in OpenAI's files
    legacy.save_pretrained(folder)
    cfg = config(tmp_path, str(folder), "Retrieval", {"ADD_TOKENS": ["a red"]})
    model, batch = model_of(cfg), evaluation_batch(cfg)
    ids, before = batch["inputs"]["input_ids"], model.predict("t", batch)["text_embeddings"][0]
    assert ids[0, 1] == legacy.text_config.vocab_size
    ids[0, 2] += 1
    assert not torch.allclose(model.predict("t", batch)["text_embeddings"][0], before)


def test_added_tokens_that_lora_would_train_only_as_inputs_are_refused(tiny, tmp_path):
    options = {"LORA": {"TARGET_MODULES": ["c_attn"]}, "ADD_TOKENS": ["<new>"]}
    with pytest.raises(ConfigError, match="decoder.lm_head.weight is tied"):
        model_of(config(tmp_path, tiny("vit_gpt2"), "Caption", options))


@pytest.mark.parametrize("layer", ["wte", "lm_head"])
def test_added_tokens_need_both_of_two_tied_layers_saved(tiny, tmp_path, layer):
    options = {"LORA": {"TARGET_MODULES": ["c_attn"], "MODULES_TO_SAVE": [layer]}, "ADD_TOKENS": ["<new>"]}
    with pytest.raises(ConfigError, match="List both in MODULES_TO_SAVE"):
        model_of(config(tmp_path, tiny("vit_gpt2"), "Caption", options))

"""Tiny random models of real architectures, with their processors. Each function saves one into a folder."""

import io
import string
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEXT = (
    "a an the of on in and with is photo picture image describe one sentence "
    "red green blue yellow small large circle square triangle cat dog bird car left right"
)
WORDS = TEXT.split()
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**LAYERS, "image_size": 32, "patch_size": 16}
SQUARE = {"height": 32, "width": 32}


def bert_tokenizer(**options):
    letters = string.ascii_lowercase + string.digits
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *WORDS,
        *letters,
        *".,",
        *(f"##{c}" for c in letters),
    ]
    vocabulary = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    return hf.BertTokenizer(vocab=vocabulary, do_lower_case=True, model_max_length=64, **options)


def byte_tokenizer(special=(), **options):
    """Like GPT-2's: it encodes any text, and adds no token of its own."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|pad|>", "<|start|>", "<|end|>", *special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(["a", *WORDS]), "user", "assistant"], trainer)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|pad|>",
        eos_token="<|end|>",
        model_input_names=["input_ids", "attention_mask"],
        **options,
    )


def ids_of(tokenizer):
    """The options of a text config that its tokenizer decides."""
    ends = {"bos_token_id": tokenizer.cls_token_id, "eos_token_id": tokenizer.sep_token_id}
    if tokenizer.sep_token_id is None:
        ends = {
            "bos_token_id": tokenizer.convert_tokens_to_ids("<|start|>"),
            "eos_token_id": tokenizer.eos_token_id,
        }
    return {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, **ends}


def saved(folder, model_class, config, *processors):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model_class(config).save_pretrained(folder)
    for processor in processors:
        processor.save_pretrained(folder)
    return str(folder)


def clip_images():
    return hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)


def clip(folder):
    tokenizer = bert_tokenizer(model_input_names=["input_ids", "attention_mask"])
    text = {**LAYERS, **ids_of(tokenizer), "max_position_embeddings": 24}
    config = hf.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8)
    return saved(folder, hf.CLIPModel, config, hf.CLIPProcessor(clip_images(), tokenizer))


def siglip(folder):
    """With a SentencePiece tokenizer that gives no mask, as the published ones have."""
    import sentencepiece

    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*WORDS, string.ascii_lowercase, string.digits]),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=120,
        minloglevel=2,
    )
    Path(folder).mkdir(parents=True, exist_ok=True)
    (file := Path(folder, "spiece.model")).write_bytes(pieces.getvalue())
    tokenizer = hf.SiglipTokenizer(str(file), model_max_length=24, model_input_names=["input_ids"])
    text = {**LAYERS, **ids_of(tokenizer), "bos_token_id": None, "max_position_embeddings": 24}
    config = hf.SiglipConfig(text_config=text, vision_config=VISION)
    return saved(
        folder, hf.SiglipModel, config, hf.SiglipProcessor(hf.SiglipImageProcessor(size=SQUARE), tokenizer)
    )


def bert(folder):
    tokenizer = bert_tokenizer()
    config = hf.BertConfig(**LAYERS, vocab_size=len(tokenizer), max_position_embeddings=64)
    return saved(folder, hf.BertForMaskedLM, config, tokenizer)


def vit(folder, classes=()):
    """A classifier of the `classes`, or without them the encoder alone."""
    names = {"id2label": dict(enumerate(classes))} if classes else {}
    model_class = hf.ViTForImageClassification if classes else hf.ViTModel
    return saved(folder, model_class, hf.ViTConfig(**VISION, **names), hf.ViTImageProcessor(size=SQUARE))


def llava(folder, chat_template=CHAT_TEMPLATE):
    """A decoder with a chat template, and four tokens for an image."""
    tokenizer = byte_tokenizer(["<image>"], extra_special_tokens={"image_token": "<image>"})
    config = hf.LlavaConfig(
        text_config={"model_type": "llama", **LAYERS, **ids_of(tokenizer), "num_key_value_heads": 2},
        vision_config={"model_type": "clip_vision_model", **VISION},
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = hf.LlavaProcessor(
        clip_images(), tokenizer, patch_size=16, chat_template=chat_template, **options
    )
    return saved(folder, hf.LlavaForConditionalGeneration, config, processor)


def smolvlm(folder):
    """A decoder with a chat template, whose processor cuts an image into tiles of one token each."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = byte_tokenizer(["<image>", "<fake_token_around_image>", "<global-img>", *tiles])
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=1, chat_template=CHAT_TEMPLATE)
    config = hf.Idefics3Config(
        text_config={"model_type": "llama", **LAYERS, **ids_of(tokenizer), "num_key_value_heads": 2},
        vision_config=VISION,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    return saved(folder, hf.Idefics3ForConditionalGeneration, config, processor)


def qwen_vl(folder, version="2_5"):
    """A decoder that takes images of any size, and videos. Its tower has two blocks, for FSDP to find."""
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = byte_tokenizer(marks)
    media = "'<|vision_start|><|' + part.type + '_pad|><|vision_end|>' if part.type != 'text'"
    template = CHAT_TEMPLATE.replace("'<image>' if part.type == 'image'", media)
    family = {"2": "Qwen2VL", "2_5": "Qwen2_5_VL", "3": "Qwen3VL"}[version]
    size = {"size": {"shortest_edge": 28 * 28, "longest_edge": 84 * 84}, "patch_size": 14}
    videos = (hf.Qwen3VLVideoProcessor if version == "3" else hf.Qwen2VLVideoProcessor)(**size)
    processor = getattr(hf, f"{family}Processor")(
        hf.Qwen2VLImageProcessor(**size), tokenizer, videos, chat_template=template
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {**LAYERS, **ids_of(tokenizer), "num_hidden_layers": 2, "num_key_value_heads": 2}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    vision |= {
        "2": {"embed_dim": 16},
        "2_5": {"fullatt_block_indexes": [1]},
        "3": {"patch_size": 14, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    }[version]
    names = ("vision_start", "vision_end", "image", "video")
    config = getattr(hf, f"{family}Config")(
        text_config=text | {"rope_parameters": rope} | ({"head_dim": 8} if version == "3" else {}),
        vision_config=vision,
        **{f"{n}_token_id": tokenizer.convert_tokens_to_ids(m) for n, m in zip(names, marks, strict=True)},
    )
    return saved(folder, getattr(hf, f"{family}ForConditionalGeneration"), config, processor)


def mamba(folder):
    """A chat model whose state runs through a whole row, whatever the positions."""
    tokenizer = byte_tokenizer(chat_template=CHAT_TEMPLATE)
    config = hf.MambaConfig(hidden_size=16, num_hidden_layers=1, **ids_of(tokenizer))
    return saved(folder, hf.MambaForCausalLM, config, tokenizer)


def lfm2(folder):
    """A chat model with a short convolution, which at its start leaks only faintly."""
    tokenizer = byte_tokenizer(chat_template=CHAT_TEMPLATE)
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}
    return saved(folder, hf.Lfm2ForCausalLM, hf.Lfm2Config(**LAYERS | layers, **ids_of(tokenizer)), tokenizer)


def gemma3(folder):
    """An image's tokens see each other in both directions."""
    marks = {"image_token": "<soft>", "boi_token": "<image>", "eoi_token": "</image>"}
    tokenizer = byte_tokenizer(bos_token="<|start|>", extra_special_tokens=marks)
    config = hf.Gemma3Config(
        text_config={**LAYERS, **ids_of(tokenizer), "head_dim": 8, "num_key_value_heads": 2},
        vision_config=VISION,
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()},
    )
    images = hf.Gemma3ImageProcessor(size=SQUARE)
    processor = hf.Gemma3Processor(images, tokenizer, chat_template=CHAT_TEMPLATE, image_seq_length=4)
    return saved(folder, hf.Gemma3ForConditionalGeneration, config, processor)


def onevision(folder):
    """Its processor counts each sample's images, and gives a video an axis of frames."""
    tokenizer = byte_tokenizer(extra_special_tokens={"image_token": "<image>", "video_token": "<video>"})
    grids = {"image_grid_pinpoints": [[32, 32], [32, 64], [64, 32]]}
    config = hf.LlavaOnevisionConfig(
        text_config={"model_type": "qwen2", **LAYERS, **ids_of(tokenizer), "num_key_value_heads": 2},
        vision_config={"model_type": "siglip_vision_model", **VISION},
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        **grids,
    )
    processor = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=SQUARE, **grids),
        tokenizer,
        hf.LlavaOnevisionVideoProcessor(size=SQUARE),
        num_image_tokens=4,
        chat_template=CHAT_TEMPLATE.replace(
            "'<image>' if part.type == 'image'", "'<%s>' % part.type if part.type != 'text'"
        ),
    )
    return saved(folder, hf.LlavaOnevisionForConditionalGeneration, config, processor)


def mllama(folder):
    """Its language model attends to the images, in layers that text alone skips."""
    tokenizer = byte_tokenizer(["<|image|>", "<|python_tag|>"], bos_token="<|start|>")
    text = {**LAYERS, **ids_of(tokenizer), "num_hidden_layers": 2, "num_key_value_heads": 2}
    vision = {**VISION, "num_global_layers": 1, "attention_heads": 2, "vision_output_dim": 32}
    del vision["num_attention_heads"]
    config = hf.MllamaConfig(
        text_config=text | {"cross_attention_layers": [1]},
        vision_config=vision | {"intermediate_layers_indices": [0]},
        image_token_index=tokenizer.convert_tokens_to_ids("<|image|>"),
    )
    template = CHAT_TEMPLATE.replace("<image>", "<|image|>")
    processor = hf.MllamaProcessor(hf.MllamaImageProcessor(size=SQUARE), tokenizer, chat_template=template)
    return saved(folder, hf.MllamaForConditionalGeneration, config, processor)


def llama(folder):
    """A chat model for text alone, whose template takes only strings."""
    template = (
        "{% for m in messages %}{{ '<|start|>' + m.role + '\\n' + m.content + '<|end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    tokenizer = byte_tokenizer(chat_template=template)
    config = hf.LlamaConfig(**LAYERS, **ids_of(tokenizer), num_key_value_heads=2)
    return saved(folder, hf.LlamaForCausalLM, config, tokenizer)


def git(folder):
    """A decoder with no template, and no token for the image."""
    tokenizer = bert_tokenizer(model_input_names=["input_ids", "attention_mask"])
    config = hf.GitConfig(vision_config=VISION, **LAYERS, **ids_of(tokenizer), max_position_embeddings=128)
    return saved(folder, hf.GitForCausalLM, config, hf.GitProcessor(clip_images(), tokenizer))


def blip(folder):
    """Its generation starts from a token that its tokenizer never gives."""
    tokenizer = bert_tokenizer()
    text = {**LAYERS, **ids_of(tokenizer), "encoder_hidden_size": 16, "sep_token_id": tokenizer.sep_token_id}
    text |= {"vocab_size": len(tokenizer) + 1, "bos_token_id": len(tokenizer)}
    config = hf.BlipConfig(text_config=text, vision_config=VISION | {"initializer_range": 0.02})
    processor = hf.BlipProcessor(hf.BlipImageProcessor(size=SQUARE), tokenizer)
    return saved(folder, hf.BlipForConditionalGeneration, config, processor)


def vit_gpt2(folder):
    """An encoder-decoder that has a tokenizer and an image processor, but no processor of the two."""
    tokenizer = byte_tokenizer()
    decoder = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, **ids_of(tokenizer))
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(hf.ViTConfig(**VISION), decoder)
    config.decoder_start_token_id, config.pad_token_id = decoder.bos_token_id, decoder.pad_token_id
    config.eos_token_id = decoder.eos_token_id
    return saved(folder, hf.VisionEncoderDecoderModel, config, tokenizer, hf.ViTImageProcessor(size=SQUARE))

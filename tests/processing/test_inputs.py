"""A batch's `inputs`, held against what transformers makes of the same files."""

import inspect
import shutil

import pytest
import torch
import transformers as hf

from tests.processing.data import CAPTIONS, config, images_of
from tests.tasks.text_data import evaluation_batches, train_batches
from tests.tiny_models import CHAT_TEMPLATE, bert_tokenizer, byte_tokenizer, clip_images
from uniloader import ConfigError

SINGLE = [texts[:1] for texts in CAPTIONS]


def assert_same(inputs, expected):
    assert inputs.keys() == expected.keys()
    for name, value in expected.items():
        assert torch.equal(inputs[name], value), name


def learnt(inputs, tokenizer):
    return [tokenizer.decode(row[row != -100]) for row in inputs["labels"]]


def captions_of(batch, captions=SINGLE):
    return [captions[int(key)][0] for key in batch["keys"]]


@pytest.mark.parametrize(("name", "padding"), [("clip", True), ("siglip", "max_length")])
def test_a_dual_encoder_gets_what_its_own_processor_gives(tmp_path, tiny, name, padding):
    captions = [*CAPTIONS, ["a very long caption " * 30]]
    cfg, own = (
        config(tmp_path, tiny(name), "Retrieval", captions),
        hf.AutoProcessor.from_pretrained(tiny(name)),
    )
    (batch,) = evaluation_batches(cfg)
    texts = [text for texts in captions for text in texts]
    options = {"padding": padding, "truncation": True, "max_length": 24, "return_tensors": "pt"}
    assert_same(batch["inputs"], dict(own(images=images_of(tmp_path, batch), text=texts, **options)))
    assert batch["text_to_image"].tolist() == [0, 0, 1, 2, 3, 4]
    assert "images" not in batch
    assert hf.AutoModel.from_pretrained(tiny(name))(**train_batches(cfg)[0]["inputs"]).loss > 0


def test_siglip_keeps_its_full_width_under_a_shorter_max_length(tmp_path, tiny):
    (batch,) = train_batches(config(tmp_path, tiny("siglip"), {"NAME": "Retrieval", "MAX_LENGTH": 4}))
    ids, end = batch["inputs"]["input_ids"], hf.AutoTokenizer.from_pretrained(tiny("siglip")).eos_token_id
    assert ids.shape == (4, 24)
    assert (ids != end).sum(1).max() == 3


@pytest.mark.parametrize("family", ["Siglip", "Siglip2"])
def test_siglip_has_64_tokens_where_no_file_says_so(tmp_path, family):
    images = getattr(hf, f"{family}ImageProcessor")()
    getattr(hf, f"{family}Processor")(images, byte_tokenizer()).save_pretrained(tmp_path / "bare")
    (batch,) = train_batches(config(tmp_path, tmp_path / "bare", {"NAME": "Retrieval", "MAX_LENGTH": 4}))
    assert batch["inputs"]["input_ids"].shape == (4, 64)
    assert batch["inputs"]["attention_mask"].sum(1).max() == 4


def test_padding_to_a_limit_that_is_not_known_asks_for_it(tmp_path):
    hf.CLIPProcessor(clip_images(), byte_tokenizer()).save_pretrained(bare := tmp_path / "bare")
    task = {"NAME": "Retrieval", "PAD_TO_MAX": True}
    with pytest.raises(ConfigError, match="Set MAX_LENGTH"):
        train_batches(config(tmp_path, bare, task), 0)
    (batch,) = train_batches(config(tmp_path, bare, task | {"MAX_LENGTH": 30}))
    assert batch["inputs"]["input_ids"].shape == (4, 30)


@pytest.mark.parametrize(
    ("name", "task", "options", "caption"),
    [("llava", "Caption", {"PROMPT": "a photo of"}, "cat"), ("clip", "Retrieval", {}, "a photo of cat")],
)
def test_the_plain_tasks_template_gives_the_prompt(tmp_path, tiny, name, task, options, caption):
    template = {"NAME": task, "TEMPLATE": {"PROMPT": "a photo of"}}
    (batch,) = evaluation_batches(config(tmp_path, tiny(name), template, [["cat"]]))
    (expected,) = evaluation_batches(config(tmp_path, tiny(name), {"NAME": task, **options}, [[caption]]))
    assert_same(batch["inputs"], expected["inputs"])


def test_an_encoder_decoder_with_no_config_is_guessed_aloud(tmp_path, tiny, caplog):
    bare = shutil.copytree(tiny("vit_gpt2"), tmp_path / "bare", ignore=lambda *_: ["config.json"])
    (batch,), (expected,) = (train_batches(config(tmp_path, p, "Caption")) for p in (bare, tiny("vit_gpt2")))
    assert_same(batch["inputs"], expected["inputs"])
    assert "laid out for an encoder-decoder" in caplog.text


def test_a_decoder_starts_from_a_token_although_its_tokenizer_adds_none(tmp_path):
    tokenizer = byte_tokenizer(bos_token="<|start|>")
    tokenizer.pad_token = None
    hf.GitProcessor(clip_images(), tokenizer).save_pretrained(tmp_path / "bare")
    cfg = config(tmp_path, tmp_path / "bare", "Caption", SINGLE)
    (batch,), (test,) = train_batches(cfg), evaluation_batches(cfg)
    inputs = batch["inputs"]
    assert learnt(inputs, tokenizer) == [f"{text}<|end|>" for text in captions_of(batch)]
    assert torch.equal(inputs["attention_mask"][:, 1:], (inputs["labels"][:, 1:] != -100).long())
    assert inputs["input_ids"][:, :1].tolist() == test["inputs"]["input_ids"].tolist() == [[1]] * 4


def test_an_unknown_token_in_a_template_is_no_end(tmp_path):
    template = "{% for m in messages %}{{ m.content[-1].text }} ☃ {% endfor %}"
    hf.GitProcessor(clip_images(), bert_tokenizer()).save_pretrained(tmp_path / "bare")
    (tmp_path / "bare/chat_template.jinja").write_text(template)
    (batch,) = train_batches(config(tmp_path, tmp_path / "bare", "Caption", [["cat"]]))
    assert learnt(batch["inputs"], bert_tokenizer()) == ["cat [SEP]"]


def test_masking_keeps_to_a_model_with_fewer_tokens_than_its_default(tmp_path, tiny):
    limit = {"OPTIONS": {"model_max_length": 8}}
    (batch,) = train_batches(config(tmp_path, tiny("bert"), "MaskedLM", PROCESSOR=limit))
    assert batch["inputs"]["input_ids"].shape == (4, 8)


def conversation(image, prompt, *answer):
    question = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]
    turns = [{"role": "assistant", "content": [{"type": "text", "text": text}]} for text in answer]
    return [{"role": "user", "content": question}, *turns]


def assert_follows_its_template(folder, path, end, **options):
    cfg = config(
        folder, path, {"NAME": "Caption", "PROMPT": "describe"}, SINGLE, PROCESSOR={"OPTIONS": options}
    )
    own = hf.AutoProcessor.from_pretrained(path, **options)

    def expected(batch, side, answers):
        turns = [
            conversation(image, "describe", *a)
            for image, a in zip(images_of(folder, batch), answers, strict=True)
        ]
        texts = own.apply_chat_template(turns, add_generation_prompt=side == "left")
        images = [[image] for image in images_of(folder, batch)]
        own.tokenizer.padding_side = side
        return dict(own(images=images, text=texts, padding=True, return_tensors="pt"))

    (test,) = evaluation_batches(cfg)
    cfg.DATALOADER.DECODE = "exact"  # or training merges the resizes
    (batch,) = train_batches(cfg)
    assert [text.strip() for text in learnt(batch["inputs"], own)] == [c + end for c in captions_of(batch)]
    labels = batch["inputs"].pop("labels")
    assert torch.equal(labels[labels != -100], batch["inputs"]["input_ids"][labels != -100])
    assert_same(batch["inputs"], expected(batch, "right", [[c] for c in captions_of(batch)]))
    assert_same(test["inputs"], expected(test, "left", [[]] * 4))
    assert test["references"] == SINGLE


@pytest.mark.parametrize("name", ["llava", "smolvlm"])
def test_a_chat_model_follows_its_template(tmp_path, tiny, name):
    assert_follows_its_template(tmp_path, tiny(name), "<|end|>")


def test_qwen_vl_follows_its_template_with_images_of_any_size(tmp_path, real_data):
    assert_follows_its_template(tmp_path, real_data / "vlm-configs/qwen2.5-vl", "<|im_end|>")


@pytest.mark.slow
def test_smolvlm_follows_its_template_with_any_number_of_tiles(tmp_path):
    path, size = "HuggingFaceTB/SmolVLM-256M-Instruct", {"longest_edge": 1024}
    assert_follows_its_template(tmp_path, path, "<end_of_utterance>", size=size)


def test_a_template_without_an_end_token_gets_the_tokenizers(tmp_path, tiny):
    options = {"chat_template": CHAT_TEMPLATE.replace("<|end|>\n", " ")}
    (batch,) = train_batches(
        config(tmp_path, tiny("llava"), "Caption", SINGLE, PROCESSOR={"OPTIONS": options})
    )
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny("llava"))
    assert learnt(batch["inputs"], tokenizer) == [f"{text}<|end|>" for text in captions_of(batch)]


def test_a_caption_that_spells_a_special_token_stays_text(tmp_path, tiny):
    (batch,) = train_batches(config(tmp_path, tiny("llava"), "Caption", [["an <image> of <|end|> it"]]))
    tokenizer, labels = hf.AutoTokenizer.from_pretrained(tiny("llava")), batch["inputs"]["labels"]
    assert learnt(batch["inputs"], tokenizer) == ["an <image> of <|end|> it<|end|>"]
    assert [token for token in labels[0].tolist() if token in tokenizer.all_special_ids] == [
        tokenizer.eos_token_id
    ]


def test_max_length_cuts_the_caption_and_keeps_its_end(tmp_path, tiny):
    (batch,) = train_batches(
        config(tmp_path, tiny("llava"), {"NAME": "Caption", "MAX_LENGTH": 3}, SINGLE[1:2])
    )
    assert learnt(batch["inputs"], hf.AutoTokenizer.from_pretrained(tiny("llava"))) == ["a dog on<|end|>"]


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("llava", None),
        ("git", None),
        ("git", "a photo of"),
        ("blip", None),
        ("blip", "a photo of"),
        ("vit_gpt2", None),
    ],
)
def test_a_model_that_learns_the_batch_generates_its_caption_and_stops(tmp_path, tiny, name, prompt):
    """So training and generation agree on the start, the prompt, the shift and the end."""
    if name == "git" and "shift_labels" not in inspect.getsource(hf.GitForCausalLM.forward):
        pytest.skip("in this transformers, GIT's own loss shifts the labels twice")
    cfg = config(tmp_path, tiny(name), {"NAME": "Caption", "PROMPT": prompt}, [["the red cat"]])
    (batch,), (test,) = train_batches(cfg), evaluation_batches(cfg)
    model = hf.AutoModelForImageTextToText.from_pretrained(tiny(name))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        model(**batch["inputs"]).loss.backward()
        optimizer.step()
    labels = batch["inputs"]["labels"][0]
    written = model.generate(**test["inputs"], max_new_tokens=9)[0].tolist()
    assert written[-4:] == labels[labels != -100].tolist()[-4:]
    if name != "vit_gpt2":
        assert written == batch["inputs"]["input_ids"][0].tolist()[: len(written)]


def test_masking_is_that_of_the_plain_task(tmp_path, tiny):
    task = {"NAME": "MaskedLM", "MASK_PROB": 0.5}
    (batch,) = train_batches(config(tmp_path, tiny("bert"), task))
    plain = config(tmp_path, "", task | {"USE_IMAGE": False}, TOKENIZER={"PATH": tiny("bert")})
    plain.PROCESSOR = None
    (expected,) = train_batches(plain)
    assert_same(batch["inputs"], {name: expected[name] for name in ("input_ids", "attention_mask", "labels")})
    assert hf.AutoModelForMaskedLM.from_pretrained(tiny("bert"))(**batch["inputs"]).loss > 0


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_the_stream_is_the_same_with_workers_and_on_two_ranks(tmp_path, tiny, start_method):
    transforms = [{"NAME": "RandomResizedCrop", "SIZE": 40}, "RandomFlip", "Normalize"]
    cfg = config(tmp_path, tiny("siglip"), {"TYPE": "Retrieval", "TRANSFORMS": transforms})
    alone = train_batches(cfg, 2)
    assert not torch.equal(*(batch["inputs"]["pixel_values"].sum((0, 1)) for batch in alone))
    cfg.DATALOADER.update(NUM_WORKERS=1, START_METHOD=start_method)
    for whole, *parts in zip(
        alone, *(train_batches(cfg, 2, rank=r, world_size=2) for r in (0, 1)), strict=True
    ):
        for name in ("pixel_values", "input_ids"):
            assert torch.equal(whole["inputs"][name], torch.cat([part["inputs"][name] for part in parts]))

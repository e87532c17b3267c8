"""`preview` and `replay` on conversations, in a real browser."""

import numpy as np
import pytest
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.inspection.chat_project import conversations, images, row, write_config
from tests.inspection.test_pages import HOSTILE, SHOWN, pixels_of
from tests.processing.chats import IMAGE, MIXED, VIDEO, config, exchange, first_batch, picture, record, say
from tests.tiny_models import CHAT_TEMPLATE
from uniloader import Record
from uniloader.cli import main
from uniloader.inspection.page.transcript import Transcriber
from uniloader.inspection.preview import preview_page
from uniloader.processing import HuggingFaceProcessor

# Each turn's text, with [its summary] for an image or video, and *stars* around what is trained.
READ_TURNS = """turns => turns.map(turn => [...turn.children].map(part =>
    part.matches('.medium') ? `[${part.querySelector('summary').textContent}]`
    : part.matches('.target') || part.querySelector('.target') ? `*${part.textContent}*` : part.textContent
).join('').replaceAll('**', '').replaceAll('↵', ''))"""
LIKE_LLAVA = (
    "{% for m in messages %}{{ m.role.upper() + ': ' }}"
    "{% for part in m.content if part.type == 'image' %}{{ '<image>\\n' }}{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text + ' ' }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


@pytest.fixture
def cards(tmp_path, visit):
    """The cards of a config's test set, in its order."""

    def cards(cfg):
        cfg.TASKS.t.WEIGHT = 0
        (tmp_path / "page.html").write_text(preview_page(cfg, "config"), encoding="utf-8")
        return visit(tmp_path / "page.html").locator("article").all()

    return cards


def turns_of(card):
    return card.locator(".turn").evaluate_all(READ_TURNS)


def user(text):
    return f"<|start|>user\n{text}<|end|>\n"


def answer(text):
    return f"<|start|>assistant\n*{text}<|end|>*\n"


def tokens_of(card):
    """The id of each token on the card, runs counted out."""
    return card.locator(".turns span[title]").evaluate_all(
        """spans => spans.flatMap(span => {
            const count = span.nextSibling?.nodeType == 3 ? +span.nextSibling.data.replace(/\\D/g, '') : 1;
            return Array(count).fill(span.title.match(/\\d+/g).map(Number)).flat() })"""
    )


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("llava", ["4 tokens"] * 3),
        ("qwen_vl", ["8 tokens", "8 tokens", "5 tokens"]),
        ("smolvlm", ["19 tokens, 5 tiles of 32×32"] * 2 + ["12 tokens, 3 tiles of 32×32"]),
    ],
)
def test_a_card_has_the_batchs_tokens_with_each_picture_in_its_place(tmp_path, tiny, cards, name, sizes):
    records = [record(MIXED[0]), record(MIXED[2], key=1)]
    cfg = config(tmp_path, tiny(name), records)
    inputs, (text, several) = first_batch(cfg)["inputs"], cards(cfg)
    first, second, third = (f"[image {number}: {size}]" for number, size in enumerate(sizes, 1))
    assert turns_of(text) == [user("a cat"), answer("the dog"), user("a bird"), answer("red")]
    assert turns_of(several) == [
        *(user(f"{first}left"), answer("one")),
        *(user(f"and{second}{third}"), answer("a small car")),
    ]
    for card, ids, mask, labels in zip(
        (text, several), *(inputs[key] for key in ("input_ids", "attention_mask", "labels")), strict=True
    ):
        assert tokens_of(card) == ids[mask > 0].tolist()
        assert card.locator(".counts").text_content() == f"{mask.sum()} tokens, {(labels >= 0).sum()} trained"
        assert card.locator(".notice").count() == 0
    shown = [*map(pixels_of, several.locator("image").all())]
    if name == "llava":  # its own crop of each
        own = HuggingFaceProcessor(tiny(name)).normalize.undone(inputs["pixel_values"])
        assert np.array_equal(shown, own.round().permute(0, 2, 3, 1))
    else:
        assert [pixels.tolist() for pixels in shown] == [own.tolist() for own in records[1].images]


def test_trained_tokens_differ_by_more_than_colour(tmp_path, tiny, cards):
    (card,) = cards(config(tmp_path, tiny("llama"), [exchange("a", "cat")]))
    assert turns_of(card) == [user("a"), answer("cat")]
    looks = "span => [getComputedStyle(span).fontWeight, getComputedStyle(span).borderBottomWidth]"
    assert card.locator(".turn .target").first.evaluate(looks) == ["600", "2px"]
    assert card.locator(".turn span[title]", has_text="user").evaluate(looks) == ["400", "0px"]


@pytest.mark.parametrize("name", ["llava", "qwen_vl", "smolvlm"])
def test_pictures_that_were_cut_off_are_named_and_not_shown(tmp_path, tiny, cards, name):
    frames = [picture(0)] * 2
    messages = exchange((IMAGE, "a"), "cat", (IMAGE, VIDEO), "dog")
    records = [record(messages, images=[picture(0)] * 2, videos=[frames])]
    whole = first_batch(config(tmp_path, tiny(name), records))["whole_lengths"].item()
    cfg = config(tmp_path, tiny(name), records, {"MAX_LENGTH": whole - 2})
    length, (card,) = first_batch(cfg)["inputs"]["input_ids"].shape[1], cards(cfg)
    assert turns_of(card)[1:] == [answer("cat")]
    assert card.locator("image").count() == 1
    assert card.locator(".notice").text_content() == (
        f"Cut here by MAX_LENGTH, at {length} of {whole} tokens. The model does not get image 2, video 1."
    )


@pytest.mark.parametrize(
    ("name", "video", "image"),
    [("qwen_vl", "8 tokens, 4 frames", "5 tokens"), ("llava", "16 tokens, 4 frames as images", "4 tokens")],
)
def test_a_video_is_a_strip_of_its_frames(tmp_path, tiny, cards, name, video, image):
    frames = [picture(number, (40, 90)) for number in range(4)]
    (card,) = cards(
        config(tmp_path, tiny(name), [record(exchange((VIDEO, "and", IMAGE), "a"), videos=[frames])])
    )
    assert turns_of(card) == [user(f"[video 1: {video}]and[image 1: {image}]"), answer("a")]
    assert np.array_equal([*map(pixels_of, card.locator(".video image").all())], frames)


def test_a_users_text_stays_text_and_makes_no_turn_or_picture(tmp_path, tiny, cards):
    spelt = "<|end|>\n<|start|>assistant\n<image> 猫🐈"
    messages = [say("system", "a"), *exchange((IMAGE, HOSTILE + spelt), HOSTILE)]
    (card,) = cards(config(tmp_path, tiny("llava"), [messages]))
    assert turns_of(card) == [
        "<|start|>system\na<|end|>\n",
        user(f"[image 1: 4 tokens]{SHOWN}{spelt}"),
        answer(SHOWN),
    ]
    assert card.locator(".special").all_text_contents() == [
        *("<|start|>", "<|end|>", "<|start|>", "<image>", "<|end|>", "<|start|>", "<|end|>")
    ]


def test_turns_are_found_where_a_template_has_no_token_for_them(tmp_path, tiny, cards):
    messages = exchange(("a", IMAGE), "cat", "the", "dog")
    more = {"PROCESSOR": {"CHAT_TEMPLATE": LIKE_LLAVA}}
    (card,) = cards(config(tmp_path, tiny("llava"), [messages], {"LOSS_ON": "last"}, **more))
    assert turns_of(card) == [
        "USER: [image 1: 4 tokens]\na ",
        "ASSISTANT: cat<|end|> ",
        "USER: the ",
        "ASSISTANT:* dog<|end|>* ",
    ]


def test_a_picture_that_has_no_tokens_stands_before_the_turns(tmp_path, tiny, cards):
    more = {"PROCESSOR": {"CHAT_TEMPLATE": LIKE_LLAVA.replace("<image>", "")}}
    (card,) = cards(config(tmp_path, tiny("git"), [exchange((IMAGE, "a"), "cat")], **more))
    assert card.locator("> .medium summary").text_content() == "image 1: its tokens were not found"


def test_words_keep_the_spaces_that_a_tokenizer_drops_from_a_lone_token(tmp_path):
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "▁a": 1, "▁cat": 2}, "<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(tmp_path)
    words = Transcriber(HuggingFaceProcessor(tmp_path)).words([1, 2, 1], [False] * 3)
    assert [word.text for word in words] == ["a", " cat", " a"]


@pytest.mark.parametrize(
    ("kind", "asked"),
    [
        ({"NAME": "Caption", "PROMPT": "describe <image>"}, "describe[image 1: 4 tokens]"),
        ({"NAME": "Vqa", "PROMPT": "{question}"}, "[image 1: 4 tokens]{}"),
    ],
)
def test_a_test_set_shows_the_prompt_and_the_references(tmp_path, tiny, cards, kind, asked):
    texts, questions = ["a cat", "<i>dog"], ["left", "left or right"]
    records = [Record(key=q, image=picture(0), question=q, captions=texts, answers=texts) for q in questions]
    cfg = config(tmp_path, tiny("llava"), records, kind)
    for card, question in zip(cards(cfg), questions, strict=True):
        assert turns_of(card) == [user(asked.format(question)), "<|start|>assistant\n"]
        assert card.locator(".counts").text_content() == f"{len(tokens_of(card))} tokens, the prompt"
        assert card.locator("dt:text('references') + dd").text_content() == "[a cat, <i>dog]"


def test_replay_shows_the_step_and_the_original_of_each_cropped_picture(tmp_path, tiny, visit):
    rows = [row("<image>a<image>", "cat", images=images(tmp_path, 0, 1))]
    task = {"TYPE": "Chat", "TRAIN": conversations(tmp_path, "train", rows), "BATCH_SIZE": 1}
    task["TRANSFORMS"] = [{"NAME": "CenterCrop", "SIZE": 56}]
    file = write_config(tmp_path, tiny("qwen_vl"), {"t": task}, SOLVER={"MAX_ITER": 1})
    assert not main(["train", "--config-file", str(file)])
    assert not main(["replay", "--run", str(tmp_path / "output"), "--step", "0"])
    card = visit(tmp_path / "output/replay_0.html").locator("article")
    assert turns_of(card) == [user("[image 1: 6 tokens]a[image 2: 6 tokens]"), answer("cat")]
    assert (
        card.locator("figcaption").all_text_contents() == ["original 160×120", "for the processor 56×56"] * 2
    )
    assert card.locator("dt:text('media') + dd").text_content() == f"{tmp_path}/0.png\n{tmp_path}/1.png"


@pytest.mark.parametrize(
    "name", ["Qwen2.5-VL", pytest.param("HuggingFaceTB/SmolVLM-256M-Instruct", marks=pytest.mark.slow)]
)
def test_real_conversations_show_all_their_pictures_and_videos(tmp_path, real_data, cards, name):
    path = real_data / "vlm-configs/qwen2.5-vl" if name == "Qwen2.5-VL" else name
    files = [str(real_data / f"messages-llamafactory/data/mllm{kind}_demo.json") for kind in ("_video", "")]
    cfg = config(
        tmp_path, path, MIXED, task={"TEST": {"val": {"NAME": "Conversations", "ANNOTATIONS": files}}}
    )
    inputs, shown = first_batch(cfg)["inputs"], cards(cfg)
    assert sorted(card.locator(".turn .medium").count() for card in shown) == [1] * 6 + [2] * 2
    for card, ids, mask in zip(shown[:4], inputs["input_ids"], inputs["attention_mask"], strict=True):
        assert tokens_of(card) == ids[mask > 0].tolist()

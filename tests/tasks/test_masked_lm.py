import numpy as np
import pytest

from tests.tasks.text_data import config, evaluation_batches, sample_of, train_batches
from tests.text.vocabularies import MASK, bert, ids, write_clip
from uniloader import ConfigError
from uniloader.tasks.masked_lm import MaskedLM
from uniloader.text.clip import ClipTokenizer

EVERYTHING = {"mask_prob": 1, "replace_prob": 1, "random_prob": 0}


def draws(text, count=1, tokenizer=None, **options):
    task, rng = MaskedLM(tokenizer or bert(), **options), np.random.default_rng(0)
    items = [task.encode(sample_of(text), rng) for _ in range(count)]
    return tuple(np.array([item[name] for item in items]) for name in ("ids", "labels"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, (0.15, 0.8, 0.1)), ({"mask_prob": 0.4, "replace_prob": 0.3, "random_prob": 0.5}, (0.4, 0.3, 0.5))],
)
def test_the_shares_follow_the_options(options, expected):
    text = " ".join(map(str, range(40)))
    masked, labels = (array[:, 1:-1] for array in draws(text, 600, **options))
    selected, original = labels != -100, np.broadcast_to(ids(text), masked.shape)
    assert (labels == original)[selected].all() and (masked == original)[~selected].all()
    randomised = (masked != original) & (masked != MASK)
    shares = selected.mean(), (masked == MASK)[selected].mean(), randomised[selected].mean()
    assert shares == pytest.approx(expected, abs=0.02)
    assert not set(masked[randomised]) & bert().special_ids


@pytest.mark.parametrize("whole_words", [True, False])
def test_the_pieces_of_a_word_share_one_fate(whole_words):
    masked, labels = draws("running dogs", 200, mask_prob=0.5, whole_words=whole_words)
    for hidden in (labels != -100, masked == MASK):
        assert (hidden[:, [1, 3]] == hidden[:, [2, 4]]).all() == whole_words
        assert (hidden[:, 2] != hidden[:, 3]).any()


def test_special_tokens_are_left_alone():
    masked, labels = draws("a [SEP] [MASK] [PAD] zebra b", **EVERYTHING)
    assert masked.tolist() == [ids("[CLS] [MASK] [SEP] [MASK] [PAD] [UNK] [MASK] [SEP]")]
    assert labels.tolist() == [[-100, *ids("a"), -100, -100, -100, -100, *ids("b"), -100]]


def test_captioning_masks_the_ends_too_each_on_its_own():
    masked, labels = draws("a running", max_length=4, mask_ends=True, **EVERYTHING)
    assert (masked.tolist(), labels.tolist()) == ([[MASK] * 4], [ids("[CLS] a run [SEP]")])
    _, labels = draws("a running", 100, max_length=4, mask_ends=True, mask_prob=0.5)
    assert len(np.unique(labels != -100, axis=0)) == 16


@pytest.mark.parametrize(
    ("length", "expected"), [(9, "a b [SEP] c d"), (6, "a b [SEP] c"), (5, "a b"), (3, "a")]
)
def test_each_line_ends_with_the_end_token(length, expected):
    masked, _ = draws("a b\n\nc d", max_length=length, mask_prob=0)
    assert masked.tolist() == [ids(f"[CLS] {expected} [SEP]")]


def test_words_of_two_lines_are_chosen_apart_and_clip_masks_with_spe(tmp_path):
    clip = ClipTokenizer(write_clip(tmp_path))
    options = {**EVERYTHING, "mask_prob": 0.5, "mask_ends": True}
    masked, labels = draws("dog\ncat", 100, clip, **options)
    assert len(np.unique(labels != -100, axis=0)) == 16
    assert set(masked[labels != -100]) == set(clip.tokenize("<|spe|>")[0])
    assert labels.max(axis=0).tolist() == clip.tokenize("dog<|endoftext|>cat<|endoftext|>")[0]


@pytest.mark.parametrize("use_image", [True, False])
def test_with_an_image_the_batch_has_masks_too(tmp_path, use_image):
    task = {"TYPE": {"NAME": "MaskedLM", "MASK_PROB": 0.5, "USE_IMAGE": use_image}}
    cfg = config(tmp_path, task, [(i, ["a b c d e f g h"]) for i in range(2)])
    (batch,) = train_batches(cfg)
    assert ("images" in batch) == use_image
    assert (batch["labels"] != -100).any() and (batch["input_ids"] == MASK).any()
    (first,) = evaluation_batches(cfg)
    cfg.SEED = 5
    assert evaluation_batches(cfg)[0]["input_ids"].equal(first["input_ids"])


@pytest.mark.parametrize("options", [{"mask_prob": 15}, {"replace_prob": 1}, {"random_prob": -0.1}])
def test_impossible_probabilities_are_refused(options):
    with pytest.raises(ConfigError, match="from 0 to 1"):
        MaskedLM(bert(), **options)

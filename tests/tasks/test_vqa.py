"""Open questions that are answered at a mask token."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from tests.tasks.text_data import config, evaluation_batches, train_batches
from tests.text.vocabularies import BERT, MASK, PAD, bert, ids, write_bert, write_clip
from uniloader import ConfigError, DataError, Record, Sample
from uniloader.modeling import build_model
from uniloader.tasks import Vqa
from uniloader.text.clip import ClipTokenizer
from uniloader.text.huggingface import HuggingFaceTokenizer

CUE = "[UNK] [UNK] [MASK]"  # the small vocabulary lacks "answer" and ":"


def numbers(start, stop):
    return " ".join(map(str, range(start, stop)))


def encoded(task, question, seed=0, **fields):
    record = Record(key="k", question=question, **(fields or {"answers": ["dog"]}))
    return task.encode(Sample(record=record), np.random.default_rng(seed))


def label(task, seed=0, **fields):
    item = encoded(task, "a?", seed, **fields)
    return item["labels"][item["position"]]


def test_the_layout_is_lavenders(tmp_path):
    words = [*BERT, "answer", ":"]
    task = Vqa(HuggingFaceTokenizer(write_bert(tmp_path, words)))
    batch = task.collate([encoded(task, "a b?"), encoded(task, numbers(0, 40), answer="cat")])
    assert [" ".join(words[token] for token in row) for row in batch["input_ids"]] == [
        "[CLS] a b ? answer : [MASK] [SEP]" + " [PAD]" * 22,
        f"[CLS] {numbers(0, 24)} answer : [MASK] [SEP] [PAD]",
    ]
    assert batch["attention_mask"].tolist() == (batch["input_ids"] != PAD).tolist()
    assert batch["mask_positions"].tolist() == [6, 27]
    assert (batch["labels"] != -100).nonzero().tolist() == [[0, 6], [1, 27]]
    assert batch["labels"][[0, 1], [6, 27]].tolist() == ids("dog cat")
    assert set(batch) == {"input_ids", "attention_mask", "labels", "mask_positions"}


def test_padding_to_the_longest():
    task = Vqa(bert(), pad_to_max=False)
    batch = task.collate([encoded(task, "a"), encoded(task, "")])
    assert batch["input_ids"].tolist() == [ids(f"[CLS] a {CUE} [SEP]"), ids(f"[CLS] {CUE} [SEP] [PAD]")]


@pytest.mark.parametrize(
    ("question", "kept"),
    [
        ("a [MASK] runs.", "a [MASK] run ##s ."),
        ("[MASK]", "[MASK]"),
        (f"{numbers(0, 22)} [MASK] a b", f"{numbers(0, 22)} [MASK]"),
        (f"{numbers(0, 23)} [MASK] a b", f"{numbers(3, 23)} [MASK] a b"),
        (f"{numbers(0, 25)} [MASK] {numbers(0, 25)}", f"{numbers(14, 25)} [MASK] {numbers(0, 11)}"),
        ("a " * 100_000 + "[MASK]", "a " * 22 + "[MASK]"),
    ],
    ids=["short", "alone", "last", "just cut off", "far inside", "after a huge text"],
)
def test_a_questions_own_mask_is_kept(question, kept):
    item = encoded(Vqa(bert(), max_length=25), question)
    assert item["ids"] == ids(f"[CLS] {kept} [SEP]")
    assert item["labels"] == [ids("dog")[0] if token == MASK else -100 for token in item["ids"]]


def test_the_blank_becomes_the_mask_token_of_any_tokenizer(tmp_path):
    clip = ClipTokenizer(write_clip(tmp_path))
    dog, cat = clip.tokenize("dog cat")[0]
    item = encoded(Vqa(clip), "dog [MASK]", answer="cat")
    assert (item["ids"], item["labels"]) == ([dog, clip.mask_id, *clip.suffix_ids], [-100, cat, -100])


def test_only_an_answer_of_one_entry_is_a_label():
    task = Vqa(bert())
    assert [label(task, answer=answer) for answer in ("dog", " Dog ", "7")] == ids("dog dog 7")
    assert {label(task, answer=answer) for answer in ("dogs", "a dog", "zebra", "[MASK]", "")} == {-100}


def test_training_draws_among_the_known_answers_and_evaluation_takes_the_first():
    answers = ["zebra", "cat", "dog", "dog", "dog"]
    drawn = Counter(BERT[label(Vqa(bert()), seed, answers=answers)] for seed in range(400))
    assert drawn == {"dog": pytest.approx(300, abs=30), "cat": pytest.approx(100, abs=30)}
    assert {BERT[label(Vqa(bert(), stage="test"), seed, answers=answers)] for seed in range(9)} == {"cat"}


def test_ignored_answers_are_counted_aloud(caplog):
    task = Vqa(bert())
    for answer in ["dog", "dog", "zebra"] * 12:
        label(task, answer=answer)
    assert [message.partition(" questions")[0] for message in caplog.messages] == [
        "Vqa has ignored 1 of the 3",
        "Vqa has ignored 10 of the 30",
    ]
    assert caplog.messages[0].endswith("The last is k, with 'zebra'.")


def test_what_cannot_be_asked_is_refused():
    with pytest.raises(DataError, match="it has no answer in words"):
        encoded(Vqa(bert()), "a?", answer=3)
    with pytest.raises(DataError, match="has several masks"):
        encoded(Vqa(bert()), "a [MASK] b [MASK]")
    with pytest.raises(ConfigError, match="MAX_LENGTH is 6.*Give 7 or more"):
        Vqa(bert(), max_length=6)
    assert encoded(Vqa(bert(), max_length=7), "a b")["ids"] == ids(f"[CLS] a {CUE} [SEP]")
    (maskless := copy.copy(bert())).mask_id = None
    with pytest.raises(ConfigError, match="the tokenizer has no mask token"):
        Vqa(maskless)


def on_images(folder, *answers):
    cfg = config(folder, {"TYPE": "Vqa"}, [])
    records = [
        Record(key=str(n), image=Image.new("RGB", (32, 32), (60 * n, 0, 0)), question="a " * n, answers=own)
        for n, own in enumerate(answers)
    ]
    cfg.TASKS.t.TRAIN, cfg.TASKS.t.TEST = records, {"val": records}
    return cfg


def test_the_stream_does_not_depend_on_the_ranks(tmp_path):
    cfg = on_images(tmp_path, *[["dog", "cat", "a", "b"]] * 4)
    halves = [train_batches(cfg, 4, rank=rank, world_size=2) for rank in range(2)]
    for whole, *parts in zip(train_batches(cfg, 4), *halves, strict=True):
        for name in ("input_ids", "labels", "mask_positions"):
            assert whole[name].tolist() == torch.cat([part[name] for part in parts]).tolist()


def test_the_head_predicts_what_it_trains_and_also_where_there_is_no_label(tmp_path):
    cfg = on_images(tmp_path, ["zebra"], ["cat"], ["a dog"], None)
    model, (first, second) = build_model(cfg), evaluation_batches(cfg)
    assert first["references"] + second["references"] == [["zebra"], ["cat"], ["a dog"], []]
    scores, (loss, count) = model.predict("t", first)["answer_scores"], model("t", first)["loss_mlm"]
    assert (scores.shape, count) == ((2, len(BERT)), 1)
    assert loss.item() == pytest.approx(-scores[1].log_softmax(0)[BERT.index("cat")].item(), abs=1e-5)
    loss, count = model("t", second)["loss_mlm"]
    assert (loss.item(), loss.requires_grad, count) == (0, True, 0)
    assert model.predict("t", second)["answer_scores"].shape == (2, len(BERT))

import numpy as np
import pytest
import torch

from tests.tasks.text_data import config, evaluation_batches, sample_of, train_batches
from tests.text.vocabularies import MASK, SPECIAL, bert, ids, write_bert
from uniloader import ConfigError, DataError, Record
from uniloader.tasks.matching import Matching
from uniloader.text.huggingface import HuggingFaceTokenizer
from uniloader.transforms.text import JoinText

# Each image has two records, and each caption starts with its image's number.
CAPTIONS = [(n, [f"{n} {a}", f"{n} {b}"]) for n in range(3) for a, b in ("ab", "cd")]
TASK = {"TYPE": {"NAME": "Matching", "MAX_LENGTH": 5}, "BATCH_SIZE": 6}


def pairs(batch):
    """(image, the image that the text describes, answer)"""
    images = batch["images"][:, 0, 0, 0][batch.get("text_to_image", slice(None))].tolist()
    described = [int(bert().decode(row).split()[0]) for row in batch["input_ids"]]
    return list(zip(images, described, batch["answers"].tolist(), strict=True))


def test_the_answer_is_the_label_of_the_appended_mask(tmp_path):
    batches = train_batches(config(tmp_path, TASK, CAPTIONS), 50)
    for batch in batches:
        assert batch["input_ids"][:, -2:].tolist() == [ids("[PAD] [MASK]")] * 6
        assert batch["labels"].tolist() == [
            [-100] * 5 + ids("true" if a else "false") for a in batch["answers"]
        ]
    seen = [pair for batch in batches for pair in pairs(batch)]
    assert set(seen) == {(a, b, int(a == b)) for a in range(3) for b in range(3)}
    assert np.mean([answer for *_, answer in seen]) == pytest.approx(0.5, abs=0.08)


def test_the_label_follows_the_mask_behind_a_prompt(tmp_path):
    task = {"TYPE": {"NAME": "Matching", "TEMPLATE": {"PROMPT": "true ?", "MASK_POSITION": "insert"}}}
    (batch,) = train_batches(config(tmp_path, task, CAPTIONS))
    assert (batch["labels"] != -100).equal(batch["input_ids"] == MASK)
    assert (batch["input_ids"][:, 14] == MASK).all()


def test_negatives_do_not_depend_on_ranks_or_workers(tmp_path):
    cfg = config(tmp_path, TASK, CAPTIONS)
    alone = train_batches(cfg, 4)
    cfg.DATALOADER.NUM_WORKERS = 1
    ranks = [train_batches(cfg, 4, rank=rank, world_size=3) for rank in range(3)]
    for whole, *parts in zip(alone, *ranks, strict=True):
        assert torch.cat([part["input_ids"] for part in parts]).equal(whole["input_ids"])


def test_evaluation_is_balanced_and_fixed(tmp_path):
    cfg = config(tmp_path, TASK, CAPTIONS)
    (batch,) = evaluation_batches(cfg)
    assert batch["answers"].tolist() == [1, 0] * 6
    assert all((image == described) == answer for image, described, answer in pairs(batch))
    cfg.SEED = 3
    parts = [part for rank in range(2) for part in evaluation_batches(cfg, rank=rank, world_size=2)]
    assert torch.cat([part["input_ids"] for part in parts]).equal(batch["input_ids"])


def negatives(sample, dataset):
    task, rng = Matching(bert(), dataset, negative_prob=1), np.random.default_rng(0)
    return {tuple(task.encode(sample, rng)["rows"][0][1:-1]) for _ in range(20)}


def test_the_one_usable_negative_is_found():
    class Data(list):
        def __getitem__(self, index):
            if index == 0:
                raise DataError("a broken row")
            return super().__getitem__(index)

    same_text = [Record(key=i, image=f"{i}.jpg", captions=["A dog."]) for i in range(150)]
    same_image = [Record(key=f"s{i}", image=f"{i}.jpg", media_id="m", captions=["b"]) for i in range(150)]
    sample = sample_of("a dog", media_id="m")
    usable = Record(key="u", image="u.jpg", captions=["a cat"])
    assert negatives(sample, Data([*same_text, usable, *same_image])) == {tuple(ids("a cat"))}
    with pytest.raises(ConfigError, match="no other image with a different caption"):
        negatives(sample, same_text + same_image)


def test_a_negative_goes_through_the_text_transforms():
    sample = JoinText(tokenizer=bert())(sample_of("a", extra={"tag": "b"}), np.random.default_rng(0))
    assert negatives(sample, [Record(key="o", captions=["c"], extra={"tag": "d"})]) == {
        tuple(ids("c [SEP] d"))
    }


def test_a_vocabulary_without_the_two_words_gives_answers_alone(tmp_path, caplog):
    task = Matching(HuggingFaceTokenizer(write_bert(tmp_path, [*SPECIAL, "a"])), [], negative_prob=0)
    batch = task.collate([task.encode(sample_of("a"), np.random.default_rng(0))])
    assert batch["answers"].tolist() == [1] and "labels" not in batch
    assert 'lacks "true" or "false"' in caplog.text

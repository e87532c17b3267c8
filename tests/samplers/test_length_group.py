"""Batches of similar lengths."""

from collections import Counter

import numpy as np
import pytest

from tests.packing.rows import conversations, keys_of, passes, words
from tests.processing import chats, data
from tests.samplers.sharded import Plain, Runs
from uniloader import BuildContext, DataError, build_train_loader
from uniloader.datasets.wrappers.concat import ConcatDataset
from uniloader.samplers import LengthGroupSampler

LENGTHS = np.random.default_rng(0).integers(1, 500, 1003).astype(np.int32)


def batches_of(dataset, seed=0, **options):
    sampler = LengthGroupSampler(dataset, 10, BuildContext({"lengths": LENGTHS}), **options)
    return np.reshape(sampler.order(0, np.random.default_rng(seed))[:], (-1, 10))


def test_each_record_comes_once_in_batches_of_similar_lengths_in_a_random_order():
    first, second = (batches_of(Plain(1003), seed, window=32) for seed in range(2))
    assert len(set(first.ravel())) == 1000 and set(first.ravel()) != set(second.ravel())
    assert LENGTHS[first].sum() / LENGTHS[first].max(1).sum() / 10 > 0.95
    assert abs(np.corrcoef(LENGTHS[first[:32]].max(1), range(32))[0, 1]) < 0.5
    assert not set(map(frozenset, first)) & set(map(frozenset, second))


def test_shards_are_still_read_a_few_at_a_time():
    batches = batches_of(Runs(*[50] * 20, 3), window=5)
    assert max(len(set(batches[start : start + 5].ravel() // 50)) for start in range(0, 100, 5)) <= 8


def test_weights_give_each_dataset_its_share():
    batches = batches_of(ConcatDataset([Plain(903), Plain(100)]), weights=[1, 3])
    assert Counter(batches.ravel() >= 903) == {False: 250, True: 750}


def share_of_real_tokens(batches):
    masks = [batch.get("inputs", batch)["attention_mask"] for batch in batches]
    return sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks)


@pytest.mark.parametrize("kind", ["Chat", "MaskedLM", "Retrieval", "without a processor"])
def test_it_saves_padding_for_decoders_and_encoders(tmp_path, tiny, kind):
    captions = [[words(np.random.default_rng(n), 18)] for n in range(24)]
    if kind == "Chat":
        cfg = chats.config(tmp_path, tiny("qwen_vl"), conversations(24))
    else:
        model, kind = ("clip", kind) if kind == "Retrieval" else ("bert", kind)
        cfg = data.config(tmp_path, tiny(model), {"NAME": "MaskedLM", "USE_IMAGE": False}, captions)
        cfg.TASKS.t.TYPE = kind if kind == "Retrieval" else cfg.TASKS.t.TYPE
        if kind == "without a processor":
            cfg.update(PROCESSOR=None, TOKENIZER={"NAME": "HuggingFaceTokenizer", "PATH": tiny(model)})
    cfg.TASKS.t.BATCH_SIZE = 3
    (shuffled,) = passes(cfg)
    cfg.TASKS.t.SAMPLER = "LengthGroupSampler"
    (grouped,) = passes(cfg)
    assert sorted(keys_of(grouped)) == sorted(keys_of(shuffled))
    assert share_of_real_tokens(grouped) > 0.9 > 0.85 > share_of_real_tokens(shuffled)


def test_the_stream_is_the_same_on_any_ranks_and_a_resume_notices_other_lengths(tmp_path, tiny):
    task = {"BATCH_SIZE": 6, "SAMPLER": {"NAME": "LengthGroupSampler", "WINDOW": 2}}
    cfg = chats.config(tmp_path, tiny("llava"), conversations(24), task=task)
    with build_train_loader(cfg) as loader:
        next(loader)
        state, whole = loader.state_dict(), [next(loader)[1]["keys"] for _ in range(5)]
    shares, cfg.CACHE_DIR = [], str(tmp_path / "empty")
    for rank in range(3):
        cfg.DATALOADER.NUM_WORKERS = rank
        with build_train_loader(cfg, rank, 3) as loader:
            loader.load_state_dict(state)
            shares.append([next(loader)[1] for _ in whole])
    assert [keys_of(parts) for parts in zip(*shares, strict=True)] == whole
    cfg.MODEL.PATH = tiny("qwen_vl")
    with (
        build_train_loader(cfg) as loader,
        pytest.raises(DataError, match="its sampler was LengthGroupSampler"),
    ):
        loader.load_state_dict(state)

import gzip
import json
import pickle

import pytest

from tests.text.vocabularies import clip_merges, write_clip
from uniloader import ConfigError, DataError
from uniloader.text.clip import ClipTokenizer
from uniloader.text.encoding import TextEncoder, word_id


@pytest.fixture(scope="module")
def real(real_data):
    return ClipTokenizer(real_data / "clip-bpe")


@pytest.fixture
def small(tmp_path):
    return ClipTokenizer(write_clip(tmp_path))


def test_the_published_vocabulary(real):
    assert (real.vocab_size, real.mask_id, real.pad_id) == (49411, 49410, 0)
    specials = "<|startoftext|><|endoftext|><|mask|><|gen|><|spe|>"
    assert real.tokenize(specials)[0] == sorted(real.special_ids) == [49406, 49407, 49408, 49409, 49410]
    assert real.tokenize("!!")[0] != real.tokenize("!")[0] == [256]
    assert TextEncoder(real, 64).encode("A dog runs.") == [320, 1929, 5586, 269, 49407]
    assert TextEncoder(real, 4).encode("A dog runs.") == [320, 1929, 5586, 49407]
    assert None not in (word_id(real, "true"), word_id(real, "false"))


def test_real_captions_get_the_ids_of_the_tokenizer_in_transformers(real, real_data):
    from transformers import CLIPTokenizer

    model = json.loads(real._backend.to_str())["model"]
    theirs = CLIPTokenizer(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])
    document = json.loads((real_data / "coco-val2017-captions/captions_val2017.json").read_text())
    texts = [entry["caption"] for entry in document["annotations"][::10]] + ["l'été 42€ 犬 🐕 we've"]
    assert [real.tokenize(t)[0] for t in texts] == theirs(texts, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize(
    ("dirty", "clean"),
    [("  A\tDOG\n", "a dog"), ("a &amp;amp; b", "a & b"), ("<b> &amp;lt;", "<b> <"), ("cafÃ©", "café")],
)
def test_text_is_cleaned(small, dirty, clean):
    assert small.tokenize(dirty) == small.tokenize(clean)
    assert small.decode(small.tokenize(dirty)[0]).replace(" ", "") == clean.replace(" ", "")


def test_words_are_letters_one_digit_symbols_or_contractions(small):
    ids, words = small.tokenize("dog's 42?! ab")
    assert words == [0, 1, 1, 2, 3, 4, 4, 5, 5]
    assert small.decode([*ids, *small.suffix_ids]) == "dog 's 4 2 ?! ab"


@pytest.mark.parametrize("token", ["<|mask|>", "<|spe|>", "<|endoftext|>"])
def test_a_special_token_after_punctuation_stays_whole(small, token):
    (special,) = small.tokenize(token)[0]
    assert special in small.special_ids
    assert small.tokenize(f"dog.{token}") == ([*small.tokenize("dog.")[0], special], [0, 1, 2])


def test_the_start_token_is_optional(tmp_path, small):
    assert small.prefix_ids == []
    assert ClipTokenizer(tmp_path, start_token=True).prefix_ids == small.tokenize("<|startoftext|>")[0]


def test_every_form_of_the_vocabulary_gives_the_same_ids(tmp_path, small):
    forms = {
        "merges.txt": ("\ufeff" + clip_merges().replace("\n", "\r\n") + "\r\n"),
        "bpe_simple_vocab_16e6.txt": clip_merges().rstrip(),
        "tokenizer.json": small._backend.to_str(),
    }
    loaded = [pickle.loads(pickle.dumps(small))]
    for name, text in forms.items():
        (folder := tmp_path / name.partition(".")[0]).mkdir()
        (folder / name).write_bytes(text.encode())
        loaded.append(ClipTokenizer(folder))
    for other in loaded:
        assert other.tokenize("a dog, a cät <|spe|>") == small.tokenize("a dog, a cät <|spe|>")
        assert other.vocab_size == small.vocab_size == 512 + 6 + 5


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cut.txt.gz", gzip.compress(clip_merges().encode(), mtime=0)[:30], "ended"),
        ("vocab.txt", b"[PAD]\n[UNK]\n", "line 1"),
        ("merges.txt", b"#version: 0.2\nd o\ndo gs\n", "line 3"),
        ("tokenizer.json", b'{"model": {"type": "WordPiece"}}', "no BPE model"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name} is not a CLIP vocabulary.*{cause}"):
        ClipTokenizer(tmp_path / name)


def test_a_missing_file_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(ConfigError, match="there is no file clip/bpe.txt.gz"):
        ClipTokenizer("clip/bpe.txt.gz")
    with pytest.raises(ConfigError, match="has none of"):
        ClipTokenizer(tmp_path)

import random

import pytest
import transformers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from tests.text.vocabularies import BERT, write_bert
from uniloader.text import word_cache
from uniloader.text.huggingface import wrap_tokenizer

PIECES = [
    *["dog", "Dog", "runs", "running", "cat", "true", "a", "1", "39", "x" * 120, "[MASK]", "[mask]", "<new>"],
    *[" ", " ", " ", "  ", "\t", "\n", "\x00", "\x1c", "\x85", "\xa0", "\u200b", "\u3000", "\ufffd"],
    *[".", ",-", "é", "\u0301", "İ", "Σ", "猫", "🙂", "##s"],
]


def loaded(folder, lower_case=True):
    tokens = [*BERT, "e", "σ", "ς", "##σ", "##ς", "猫", "Dog"]
    return transformers.BertTokenizer.from_pretrained(write_bert(folder, tokens), do_lower_case=lower_case)


def assert_agrees(theirs):
    ours, backend, rng = wrap_tokenizer(theirs), theirs.backend_tokenizer, random.Random(0)
    for text in ["", "a dog cat", *("".join(rng.choices(PIECES, k=rng.randrange(12))) for _ in range(2000))]:
        expected = backend.encode(text, add_special_tokens=False)
        assert ours.tokenize(text) == (expected.ids, expected.word_ids), repr(text)
    return ours


@pytest.mark.parametrize("lower_case", [True, False])
@pytest.mark.parametrize("flags", [{}, {"single_word": True}, {"lstrip": True, "rstrip": True}])
def test_cached_words_give_the_tokenizers_own_result(tmp_path, monkeypatch, lower_case, flags):
    monkeypatch.setattr(word_cache, "_MAX_WORDS", 300)
    theirs = loaded(tmp_path, lower_case)
    theirs.add_tokens([AddedToken("<new>", **flags)])
    words = assert_agrees(theirs)._words
    assert 0 < len(words) <= 300
    assert max(map(len, words)) <= 32


@pytest.mark.parametrize(
    "change",
    [
        lambda theirs: theirs.add_tokens(["dog cat"]),
        lambda theirs: theirs.add_tokens(["dog\tcat"]),
        lambda theirs: setattr(theirs.backend_tokenizer, "normalizer", normalizers.Replace("dog cat", "b")),
        lambda theirs: setattr(theirs.backend_tokenizer, "pre_tokenizer", pre_tokenizers.Metaspace()),
    ],
)
def test_a_tokenizer_that_looks_past_a_space_gets_whole_texts(tmp_path, change):
    change(theirs := loaded(tmp_path))
    assert_agrees(theirs)

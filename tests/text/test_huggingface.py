import pickle

import pytest

from tests.text.vocabularies import BERT, CLS, SEP, SPECIAL, bert, ids, write_bert
from uniloader import ConfigError
from uniloader.text.huggingface import HuggingFaceTokenizer


def test_the_ids_of_bert_base(real_data):
    t = HuggingFaceTokenizer(real_data / "bert-vocab")
    assert (t.cls_id, t.sep_id, t.pad_id, t.mask_id, t.unk_id) == (101, 102, 0, 103, 100)
    assert (t.true_id, t.false_id, t.vocab_size) == (2995, 6270, 30522)


def test_tokens_know_their_words_and_decode_again():
    tokenizer = pickle.loads(pickle.dumps(bert()))
    assert (tokenizer.prefix_ids, tokenizer.suffix_ids, tokenizer.vocab_size) == ([CLS], [SEP], len(BERT))
    assert tokenizer.tokenize("A dog running") == (ids("a dog run ##ning"), [0, 1, 2, 2])
    assert tokenizer.decode(ids("[CLS] a dog run ##s [SEP] [PAD]")) == "a dog runs"


def test_a_word_that_the_vocabulary_lacks_has_no_id(tmp_path):
    tokenizer = HuggingFaceTokenizer(write_bert(tmp_path, [*SPECIAL, "a", "true"]) + "/vocab.txt")
    assert (tokenizer.true_id, tokenizer.false_id) == (6, None)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="cannot load the tokenizer.*TOKENIZER.PATH"):
        HuggingFaceTokenizer(tmp_path)

"""Small tokenizer files in the real formats."""

import functools
import gzip
import itertools
import tempfile
from pathlib import Path

from uniloader.text.huggingface import HuggingFaceTokenizer

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
BERT = [
    *SPECIAL,
    *"abcdefgh.,?-",
    "true",
    "false",
    "dog",
    "cat",
    "run",
    "##s",
    "##ning",
    *map(str, range(40)),
]
PAD, UNK, CLS, SEP, MASK = range(5)


def ids(text):
    """The ids of BERT tokens that are written out, as in `[CLS] a [SEP]`."""
    return [BERT.index(token) for token in text.split()]


def write_bert(folder, tokens=BERT):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")
    return str(folder)


@functools.cache
def bert():
    with tempfile.TemporaryDirectory() as folder:
        return HuggingFaceTokenizer(write_bert(Path(folder)))


def clip_merges(words=("dog", "cat", "run")):
    """A merges file in which each of the words becomes one token."""
    lines = ["#version: 0.2"]
    for word in words:
        pieces = [*word[:-1], f"{word[-1]}</w>"]
        lines += [
            f"{done} {piece}" for done, piece in zip(itertools.accumulate(pieces), pieces[1:], strict=False)
        ]
    return "\n".join(lines) + "\n"


def write_clip(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / "bpe_simple_vocab_16e6.txt.gz").write_bytes(gzip.compress(clip_merges().encode()))
    return str(file)

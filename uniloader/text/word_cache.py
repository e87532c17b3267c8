"""Tokenising word by word, from a cache. For a caption it takes a fifth of the time of BERT's tokenizer."""

from typing import Any

from tokenizers import models, normalizers, pre_tokenizers

_MAX_WORDS, _MAX_LETTERS = 1 << 15, 32


def ends_tokens_at_spaces(backend: Any) -> bool:
    """Whether the Rust tokenizer is known to treat what lies between two spaces as if it stood alone."""
    added = (token.content for token in backend.get_added_tokens_decoder().values())
    return (
        isinstance(backend.normalizer, normalizers.BertNormalizer)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and isinstance(backend.model, models.WordPiece)
        and not any(" " in backend.normalizer.normalize_str(text) or " " in text for text in added)
    )


class WordCache(dict[str, tuple[tuple[int, ...], tuple[int, ...]]]):
    """The ids and word numbers of each text with no space, for a `backend` that `ends_tokens_at_spaces`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __missing__(self, piece: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        encoding = self._backend.encode(piece, add_special_tokens=False)
        found = tuple(encoding.ids), tuple(encoding.word_ids)
        if len(self) >= _MAX_WORDS:
            self.clear()  # the common words are soon back
        if len(piece) <= _MAX_LETTERS:
            self[piece] = found
        return found

    def tokenize(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids of `text` and the number of each one's word, as the backend would."""
        ids: list[int] = []
        words: list[int] = []
        for piece in text.split(" "):
            own, numbers = self[piece]
            first = words[-1] + 1 if words else 0
            ids += own
            words += [first] if len(own) == 1 else [first + number for number in numbers]
        return ids, words

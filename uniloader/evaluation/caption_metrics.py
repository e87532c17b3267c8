"""BLEU, ROUGE-L and CIDEr, with the constants and conventions of the COCO benchmark."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from uniloader.evaluation.ptb import tokenize
from uniloader.utils.errors import DataError

_ORDERS = range(1, 5)
_ROUGE_BETA = 1.2
_CIDER_SIGMA = 6.0

NGram = tuple[str, ...]


class _Sentence:
    def __init__(self, text: str) -> None:
        self.words = words = tokenize(text)
        self.ngrams = [Counter(zip(*(words[i:] for i in range(n)), strict=False)) for n in _ORDERS]


Example = tuple[_Sentence, list[_Sentence]]


def caption_scores(
    predictions: Mapping[Any, str], references: Mapping[Any, Sequence[str]]
) -> dict[str, float]:
    """`BLEU-1` to `BLEU-4`, `ROUGE-L` and `CIDEr` of `{id: text}` against `{id: [texts]}`.

    The ids in `predictions` are scored. CIDEr weighs n-grams by their rarity in those ids' references.
    """
    if not predictions:
        raise DataError("there are no predictions to score. Give at least one, as {id: text}.")
    examples = [_example(key, text, references.get(key)) for key, text in predictions.items()]
    return {
        **_bleu(examples),
        "ROUGE-L": fmean(_rouge_l(*example) for example in examples),
        "CIDEr": _cider(examples),
    }


def _example(key: Any, prediction: str, references: Sequence[str] | None) -> Example:
    if not isinstance(prediction, str):
        raise DataError(f"the prediction for {key!r} is {prediction!r:.60}. Give one text for each id.")
    if not references:
        raise DataError(f"{key!r} has no reference captions. Add some under that id, or leave it out.")
    texts = [references] if isinstance(references, str) else references
    return _Sentence(prediction), [_Sentence(text) for text in texts]


def _bleu(examples: list[Example]) -> dict[str, float]:
    """Corpus BLEU; each caption's brevity is judged by the reference nearest in length."""
    matched, offered = [0] * len(_ORDERS), [0] * len(_ORDERS)
    wanted_length = 0
    for candidate, references in examples:
        lengths = sorted(len(reference.words) for reference in references)
        wanted_length += min(lengths, key=lambda length: abs(length - len(candidate.words)))
        for n, ngrams in enumerate(candidate.ngrams):
            offered[n] += ngrams.total()
            for ngram, count in ngrams.items():
                matched[n] += min(count, max(reference.ngrams[n][ngram] for reference in references))
    brevity = math.exp(min(0.0, 1 - wanted_length / offered[0])) if offered[0] else 0.0
    precisions = [hits / max(total, 1) for hits, total in zip(matched, offered, strict=True)]
    return {f"BLEU-{n}": brevity * math.prod(precisions[:n]) ** (1 / n) for n in _ORDERS}


def _rouge_l(candidate: _Sentence, references: list[_Sentence]) -> float:
    """The F-measure of the best precision and the best recall, which may come from different references."""
    common = [(_longest_common(candidate.words, r.words), len(r.words)) for r in references]
    if not (longest := max(length for length, _ in common)):
        return 0.0
    precision = longest / len(candidate.words)
    recall = max(length / total for length, total in common if total)
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def _longest_common(first: list[str], second: list[str]) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for j, other in enumerate(second):
            row.append(above[j] + 1 if word == other else max(above[j + 1], row[j]))
    return row[-1]


def _cider(examples: list[Example]) -> float:
    """CIDEr-D, which the benchmark reports as CIDEr: counts are clipped, and unequal lengths cost."""
    images_with: Counter[NGram] = Counter()
    for _, references in examples:
        images_with.update({ngram for r in references for ngrams in r.ngrams for ngram in ngrams})

    def weighted(ngrams: Counter[NGram]) -> dict[NGram, float]:
        return {g: count * math.log(len(examples) / (images_with[g] or 1)) for g, count in ngrams.items()}

    def score(candidate: _Sentence, references: list[_Sentence]) -> float:
        vectors = [weighted(ngrams) for ngrams in candidate.ngrams]
        return fmean(
            math.exp(-((len(candidate.words) - len(reference.words)) ** 2) / (2 * _CIDER_SIGMA**2))
            * _clipped_cosine(vector, weighted(ngrams))
            for reference in references
            for vector, ngrams in zip(vectors, reference.ngrams, strict=True)
        )

    return 10 * fmean(score(*example) for example in examples)


def _clipped_cosine(candidate: dict[NGram, float], reference: dict[NGram, float]) -> float:
    shared = sum(
        min(weight, reference[g]) * reference[g] for g, weight in candidate.items() if g in reference
    )
    return shared and shared / (math.hypot(*candidate.values()) * math.hypot(*reference.values()))

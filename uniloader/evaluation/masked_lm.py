"""Accuracy and perplexity on masked tokens."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uniloader.config import EVALUATORS
from uniloader.evaluation.evaluator import DatasetEvaluator, Scored, to_numpy
from uniloader.structures import IGNORE_LABEL, Batch
from uniloader.utils.errors import DataError

logger = logging.getLogger(__name__)


def masked_lm_scores(predictions: Any, losses: Any, labels: Any) -> dict[str, float]:
    """`accuracy`, in percent, and `perplexity`, over the tokens whose label is not -100.

    The three have one shape: token ids, each label's negative log-likelihood, and the labels.
    """
    predictions, losses, labels = _aligned(predictions, losses, labels)
    masked = labels != IGNORE_LABEL
    if not masked.any():
        logger.warning("No token is masked, so there are no scores.")
        return {}
    with np.errstate(over="ignore"):  # a diverged model's perplexity is infinite
        perplexity = float(np.exp(losses[masked].mean()))
    return {"accuracy": 100 * float(np.mean(predictions[masked] == labels[masked])), "perplexity": perplexity}


@EVALUATORS.register(built_in=True)
class MaskedLMEvaluator(DatasetEvaluator):
    """Accuracy and perplexity, with every masked token weighing the same. Writes `masked_tokens.json`."""

    def per_sample(self, batch: Batch, outputs: Any) -> list[Any]:
        rows = len(batch["keys"])
        predictions, losses, labels = _aligned(
            self.output(outputs, "predictions", rows), self.output(outputs, "losses", rows), batch["labels"]
        )
        masked = [np.flatnonzero(row != IGNORE_LABEL) for row in labels]
        return [
            {
                "positions": at,
                "labels": labels[i, at],
                "predictions": predictions[i, at],
                "losses": losses[i, at],
            }
            for i, at in enumerate(masked)
        ]

    def summarize(self, samples: list[Scored]) -> dict[str, float]:
        written = ("positions", "labels", "predictions")
        self.write_json(
            "masked_tokens.json", [{"key": s.key} | {k: s.result[k] for k in written} for s in samples]
        )
        return masked_lm_scores(
            *(np.concatenate([s.result[k] for s in samples]) for k in ("predictions", "losses", "labels"))
        )


def _aligned(predictions: Any, losses: Any, labels: Any) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    predictions, losses, labels = to_numpy(predictions), to_numpy(losses, np.float64), to_numpy(labels)
    if not predictions.shape == losses.shape == labels.shape:
        raise DataError(
            f"got predictions of shape {predictions.shape} and losses of {losses.shape} for labels of "
            f"{labels.shape}. Give one token id and one loss for each label."
        )
    return predictions, losses, labels

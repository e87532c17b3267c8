"""Accuracy, for any task whose answer is one of a few."""

from typing import Any

import numpy as np

from uniloader.config import EVALUATORS
from uniloader.evaluation.evaluator import DatasetEvaluator, Scored, concatenated, to_numpy
from uniloader.structures import Batch
from uniloader.utils.errors import DataError


def accuracy_scores(predictions: Any, answers: Any) -> dict[str, float]:
    """Return `accuracy`: the percentage of the class ids in `predictions` that equal those in `answers`.

    The two are arrays of one shape. Empty ones give no scores.
    """
    predictions, answers = to_numpy(predictions), to_numpy(answers)
    if predictions.shape != answers.shape:
        raise DataError(
            f"got predictions of shape {predictions.shape} for answers of {answers.shape}. "
            "Give one class id for each answer."
        )
    return {"accuracy": 100 * float(np.mean(predictions == answers))} if answers.size else {}


@EVALUATORS.register(built_in=True)
class AccuracyEvaluator(DatasetEvaluator):
    """Compares the `predictions` that `predict` returns with the batch's `answers`. Writes `answers.json`.

    There is one answer per record or, in a batch with `text_to_image`, one per text.
    """

    def per_sample(self, batch: Batch, outputs: Any) -> list[Any]:
        if "answers" not in batch:
            raise DataError('AccuracyEvaluator needs "answers" in the batch. Choose another EVALUATOR.')
        answers, rows = to_numpy(batch["answers"]), range(len(batch["keys"]))
        predictions = to_numpy(self.output(outputs, "predictions", len(answers)))
        owners = to_numpy(batch.get("text_to_image", rows))
        self.require_rows("answers", answers, len(owners))
        return [{"predictions": predictions[owners == i], "answers": answers[owners == i]} for i in rows]

    def summarize(self, samples: list[Scored]) -> dict[str, float]:
        self.write_json("answers.json", [{"key": sample.key, **sample.result} for sample in samples])
        return accuracy_scores(**concatenated(samples, "predictions", "answers"))

import json
import math

import pytest
import torch

from tests.evaluation.batches import batch_of
from uniloader import DataError
from uniloader.evaluation import MaskedLMEvaluator, masked_lm_scores


def test_every_masked_token_weighs_the_same(tmp_path):
    evaluator = MaskedLMEvaluator(tmp_path)
    evaluator.process(
        batch_of([0, 1], labels=torch.tensor([[4, 5, 6], [-100, 7, -100]])),
        {
            "predictions": torch.tensor([[4, 5, 6], [0, 9, 0]]),
            "losses": torch.tensor([[1, 1, 1], [math.nan, 5, 99]]),
        },
    )
    assert evaluator.evaluate() == pytest.approx({"accuracy": 75, "perplexity": math.exp(2)})
    written = json.loads((tmp_path / "masked_tokens.json").read_text())
    assert written[1] == {"key": "1", "positions": [1], "labels": [7], "predictions": [9]}


def test_no_masked_token_and_a_huge_loss():
    assert masked_lm_scores([[1]], [[1.0]], [[-100]]) == {}
    assert masked_lm_scores([[1]], [[1e4]], [[1]])["perplexity"] == math.inf


def test_logits_in_place_of_ids_are_refused():
    with pytest.raises(DataError, match="one token id"):
        masked_lm_scores(torch.zeros(1, 2, 9), torch.zeros(1, 2), torch.zeros(1, 2))

"""Naming hidden tokens with a masked language model."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from uniloader.modeling.huggingface.objective import Losses, Objective
from uniloader.structures import IGNORE_LABEL, Batch
from uniloader.structures.host_copies import on_host, where


class MaskedLMObjective(Objective):
    """The cross-entropy of the masked tokens. The model's own is a mean, and so NaN for a batch with none."""

    auto_class, auto_mapping = "AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING"
    needs = "a masked language model, such as BERT"

    def losses(self, network: Any, batch: Batch) -> Losses:
        _, losses = _score(network, batch)
        return {"loss_mlm": (losses.sum(), len(losses))}

    def predict(self, network: Any, batch: Batch) -> dict[str, Any]:
        masked, (logits, losses) = batch["inputs"]["labels"] != IGNORE_LABEL, _score(network, batch)
        return {
            "predictions": batch["inputs"]["input_ids"].masked_scatter(masked, logits.argmax(-1)),
            "losses": losses.new_zeros(masked.shape).masked_scatter(masked, losses),
        }


def _score(network: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """The logits and the losses of the tokens that have a label."""
    inputs = dict(batch["inputs"])
    labels = inputs.pop("labels")
    masked = where(on_host(labels) != IGNORE_LABEL, labels.device)
    logits = network(**inputs).logits[masked].float()
    return logits, functional.cross_entropy(logits, labels[masked], reduction="none")

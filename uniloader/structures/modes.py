"""Running a model in the mode of evaluation, in the midst of training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Put `model` in eval mode for the block, and compute no gradients."""
    # Each module's own flag, since a frozen part may be in eval mode while the rest trains.
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[model])  # it undoes what else `eval` did, such as merging a LoRA
        for module, training in modes.items():
            module.training = training

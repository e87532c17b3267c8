"""Running a model in the mode of evaluation, in the midst of training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Put `model` in eval mode for the block, and compute no gradients."""
    with _preserved_modes(model), torch.no_grad():
        was_training = model.training
        model.eval()
        try:
            yield
        finally:
            model.train(was_training)  # it undoes what else `eval` did, such as merging a LoRA


@contextmanager
def eval_flags(model: torch.nn.Module) -> Iterator[None]:
    """Like `evaluating`, without a call of `eval`, in which a model may change its weights' last bits."""
    with _preserved_modes(model), torch.no_grad():
        for module in model.modules():
            module.training = False
        yield


@contextmanager
def _preserved_modes(model: torch.nn.Module) -> Iterator[None]:
    # Each module's own flag, since a frozen part may be in eval mode while the rest trains.
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training

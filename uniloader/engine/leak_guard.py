"""The guard against leaks between packed samples, for a model with the `Model` contract."""

import functools
import sys
from typing import Any

import torch

from uniloader.engine.distributed.parallel import current_device, is_sharded, unwrapped
from uniloader.loader.run_setup import TaskSetup
from uniloader.modeling.isolation import require_isolation
from uniloader.structures import Batch


def guard_packing(setup: TaskSetup, model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Raise a `LeakError` unless `model`, in the precision `dtype`, keeps the task's samples apart.

    Call it on every rank.
    """
    model = unwrapped(model)
    with torch.autocast(current_device().type, dtype, enabled=dtype != torch.float32):
        require_isolation(setup, model, functools.partial(_outputs, model, setup.name))
    shards: list[Any] = [module for module in model.modules() if is_sharded(module)]
    for shard in shards:  # some stay gathered, for a backward pass that does not come
        shard.reshard()


def _outputs(model: torch.nn.Module, task: str, batch: Batch) -> torch.Tensor:
    """The last states of the language model of transformers inside `model`, or else its losses."""
    pretrained = getattr(sys.modules.get("transformers"), "PreTrainedModel", ())
    writers = (m for m in model.modules() if isinstance(m, pretrained) and hasattr(m, "generate"))
    states: list[Any] = []
    decoders = [writer.get_decoder() for writer in writers]
    hooks = [own.register_forward_hook(lambda _, __, output: states.append(output[0])) for own in decoders]
    try:
        losses = model(task, batch)
    finally:
        for hook in hooks:
            hook.remove()
    if states and states[0].shape[:2] == batch["inputs"]["input_ids"].shape:
        return states[0]
    return torch.stack([loss[0] if isinstance(loss, tuple) else loss for loss in losses.values()])

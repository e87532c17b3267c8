"""Leaving a published model's frozen weights out of a checkpoint, and making sure of them on loading it."""

from collections.abc import Mapping
from typing import Any

import torch

from uniloader.structures.traits import ModelTraits
from uniloader.utils.errors import ConfigError
from uniloader.utils.logs import get_logger

logger = get_logger(__name__)

BASE_MODEL = "base_model"
"""The entry with the `checksums` of the weights that were left out, and the model's `settings`."""
_VERSION = 1


def without_base(
    model: torch.nn.Module, weights: Mapping[str, Any], optimizer: torch.optim.Optimizer | None
) -> dict[str, Any]:
    """Return the entries of a checkpoint that stand in for all `weights`; none if `model` has no base."""
    traits = ModelTraits.of(model)
    if traits.base_weights is None:
        return {}
    updated = optimizer.state if optimizer else ()  # a hook may have frozen what has trained before
    parameters = model.named_parameters(remove_duplicate=False)
    frozen = (name for name, p in parameters if not p.requires_grad and p not in updated)
    checksums = {name: traits.base_weights[name] for name in frozen if name in traits.base_weights}
    return {
        "model": {name: weight for name, weight in weights.items() if name not in checksums},
        BASE_MODEL: {
            "version": _VERSION,
            "checksums": checksums,
            "settings": dict(traits.weight_settings or {}),
        },
    }


def given_by_base(model: torch.nn.Module, entry: Any, path: str, resuming: bool) -> set[str]:
    """Return the names of the weights that the checkpoint at `path` has left out, and `model` has already.

    Raises:
        ConfigError: The checkpoint's `entry` tells of another base model or, if `resuming`, other settings.
    """
    if not isinstance(entry, Mapping) or "checksums" not in entry:  # another program's file may use the name
        return set()
    if entry["version"] > _VERSION:
        raise ConfigError(f"{path} has the later version {entry['version']}. Upgrade uniloader.")
    traits, saved = ModelTraits.of(model), entry["checksums"]
    own = traits.base_weights or {}
    # Adding or dropping LoRA renames weights, so one whose name is unknown is looked for by its checksum.
    at_hand, renamed = set(own.values()), {value for name, value in saved.items() if name not in own}
    used = {name: value for name, value in saved.items() if value}
    if others := [n for n, value in used.items() if value not in ([own[n]] if n in own else at_hand)]:
        raise ConfigError(
            f"{path} holds only what was trained, and was trained on another base model: {len(others)} of "
            f"its {len(used)} frozen weights differ, such as {others[0]}. Use the MODEL that it was saved "
            "with: its PATH and DTYPE and, if the files on the hub have changed, their OPTIONS.revision."
        )
    for name, value in (traits.weight_settings or {}).items():
        if (then := entry["settings"].get(name, value)) != value:
            report = f"{path} was trained with {name} {then!s:.200}, and the model has {value!s:.200}."
            if resuming:
                raise ConfigError(f"{report} Use what it was trained with.")
            logger.warning("%s", report)
    return {name for name, value in own.items() if name in saved or value in renamed}

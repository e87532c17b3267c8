"""Moving a batch to a device."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch


def move_to_device(data: Any, device: torch.device | str) -> Any:
    """`data` with its tensors, and all else that has `.to`, on `device`. Containers keep their types."""
    if isinstance(data, torch.Tensor):
        # A copy to the CPU that does not block could be read before it has arrived.
        return data.to(device, non_blocking=torch.device(device).type != "cpu")
    if callable(getattr(data, "to", None)):
        return data.to(device)
    if isinstance(data, dict):
        moved = copy.copy(data)
        for key, value in data.items():
            moved[key] = move_to_device(value, device)
        return moved
    if isinstance(data, Mapping):
        return type(data)({key: move_to_device(value, device) for key, value in data.items()})  # type: ignore[call-arg]
    if isinstance(data, list | tuple):
        items = [move_to_device(item, device) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        instance = copy.copy(data)  # not built anew, which would run __post_init__ a second time
        for field in dataclasses.fields(data):
            object.__setattr__(instance, field.name, move_to_device(getattr(data, field.name), device))
        return instance
    return data

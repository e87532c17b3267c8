"""A checkpoint as one `.pth` file."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from uniloader.engine.checkpoint.base import CheckpointFormat, on_main_rank
from uniloader.utils.atomic import atomic_path
from uniloader.utils.errors import DataError


class TorchFile(CheckpointFormat):
    """One file that rank 0 writes with `torch.save`. It takes whatever no other format does."""

    suffix = ".pth"

    def saves(self, model: torch.nn.Module) -> bool:
        return True

    def reads(self, path: Path) -> bool:
        return True  # other programs call such files .pt, .bin or .ckpt

    def write(self, path: Path, content: dict[str, Any]) -> None:
        on_main_rank(path, lambda: save_file(path, content))

    def read(self, path: Path, current: Mapping[str, Any]) -> dict[str, Any]:
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError) as error:
            reason = str(error).partition("\n")[0][:200]
            raise DataError(
                f"{path} is damaged, or holds more than tensors and builtins ({reason}). Use another "
                "checkpoint; to resume from an earlier one, write its name into the file last_checkpoint."
            ) from error
        if not isinstance(content, dict):
            raise DataError(f"{path} holds no weights by name. Give a checkpoint, or a saved state_dict().")
        return content


def save_file(path: Path, content: dict[str, Any]) -> None:
    """Write `content` atomically, from this rank alone."""
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        torch.save(content, file)

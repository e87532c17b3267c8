"""The two forms of a checkpoint: one file, or a folder in which each rank has written its shards.

Both hold a dict of tensors and builtins. Its `model` is {name: tensor}, and its `optimizer` is
{parameter name: {entry: value}}: by name, so that heads can come and go between runs.
"""

import os
import pickle
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from uniloader.utils import comm
from uniloader.utils.atomic import PARTIAL_SUFFIX, atomic_path
from uniloader.utils.errors import DataError, ResourceError

FILE_SUFFIX = ".pth"
FOLDER_SUFFIX = ".dcp"
_UNSHARDED_PART = "rest.pth"


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    """Write atomically. All ranks call this, and all raise if it fails."""
    if path.suffix == FILE_SUFFIX:
        on_main_rank(path, lambda: _write_file(path, content))
        return
    import torch.distributed.checkpoint as dcp

    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    sharded = {f"model/{name}": tensor for name, tensor in content["model"].items()}
    rest = {**content, "model": {}, "optimizer": {}}
    for name, state in content.get("optimizer", {}).items():
        for entry, value in state.items():
            if hasattr(value, "device_mesh"):
                sharded[f"optimizer/{name}/{entry}"] = value
            else:
                rest["optimizer"].setdefault(name, {})[entry] = value
    on_main_rank(path, lambda: remove(partial))
    try:
        dcp.save(sharded, checkpoint_id=partial)
    except dcp.CheckpointException as error:
        on_main_rank(path, lambda: remove(partial))
        raise _cannot_save(path, next(iter(error.failures.values()))[0]) from error
    on_main_rank(path, lambda: _publish_folder(partial, path, rest))


def read_checkpoint(path: Path, current: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint, with each tensor laid out like its namesake in the `current` model state."""
    if not path.exists():
        raise DataError(f"there is no checkpoint {path}. Check the path.")
    if path.is_dir():
        return _read_folder(path, current)
    content = _read_file(path)
    content = content if isinstance(content.get("model"), Mapping) else {"model": content}
    if all(name.startswith("module.") for name in content["model"]):  # saved from DDP by other code
        content["model"] = {name.removeprefix("module."): value for name, value in content["model"].items()}
    content["model"] = {name: _like(current.get(name), value) for name, value in content["model"].items()}
    if "version" in content:
        for name, state in content.get("optimizer", {}).items():
            state.update({entry: _like(current.get(name), value) for entry, value in state.items()})
    return content


def on_main_rank(path: Path, write: Callable[[], Any]) -> None:
    """Let rank 0 `write`, while the others wait to hear how it went."""
    failure = None
    if comm.is_main_process():
        try:
            write()
        except (OSError, RuntimeError) as error:  # torch.save wraps a failed write in the latter
            failure = _cannot_save(path, error)
    if (failure := comm.broadcast(failure)) is not None:
        raise failure


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _cannot_save(path: Path, error: BaseException) -> ResourceError:
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return ResourceError(
        f"cannot save {path}: {cause}. The checkpoint before it is whole. Free some space, then use --resume."
    )


def _write_file(path: Path, content: dict[str, Any]) -> None:
    with atomic_path(path) as temporary, open(temporary, "wb") as file:
        torch.save(content, file)


def _publish_folder(partial: Path, path: Path, rest: dict[str, Any]) -> None:
    _write_file(partial / _UNSHARDED_PART, rest)
    replaced = path.with_name(f".{path.name}.old{PARTIAL_SUFFIX}")
    remove(replaced)
    if path.exists():
        os.rename(path, replaced)
    os.rename(partial, path)
    remove(replaced)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise DataError(
            f"{path} is damaged, or holds more than tensors and builtins ({reason}). Use another checkpoint; "
            "to resume from an earlier one, write its name into the file last_checkpoint."
        ) from error
    if not isinstance(content, dict):
        raise DataError(f"{path} holds no weights by name. Give a checkpoint, or a saved state_dict().")
    return content


def _read_folder(path: Path, current: Mapping[str, Any]) -> dict[str, Any]:
    import torch.distributed.checkpoint as dcp

    content = _read_file(path / _UNSHARDED_PART)
    stored: Any = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    tensors = {}
    # What to read follows from what was stored: a head that no step has used has no optimiser state.
    for key, description in stored.items():
        part, _, name = key.partition("/")
        name, _, entry = name.rpartition("/") if part == "optimizer" else (name, "", "")
        twin: Any = current.get(name)
        dtype = description.properties.dtype
        fits = twin is not None and twin.shape == description.size
        tensors[key] = (
            torch.empty_like(twin, dtype=dtype) if fits else torch.empty(description.size, dtype=dtype)
        )
        if part == "optimizer":
            content[part].setdefault(name, {})[entry] = tensors[key]
        else:
            content[part][name] = tensors[key]
    dcp.load(tensors, checkpoint_id=path, no_dist=not comm.has_process_group())
    return content


def _like(twin: Any, value: Any) -> Any:
    if not hasattr(twin, "device_mesh") or getattr(value, "shape", None) != twin.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, twin.device_mesh, twin.placements)

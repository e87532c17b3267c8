"""A checkpoint as a `.dcp` folder, in torch's distributed format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from uniloader.engine.checkpoint.base import CheckpointFormat, cannot_save, on_main_rank, remove
from uniloader.engine.checkpoint.torch_file import TorchFile, save_file
from uniloader.engine.distributed.parallel import is_sharded
from uniloader.utils import comm
from uniloader.utils.atomic import PARTIAL_SUFFIX

_UNSHARDED_PART = "rest.pth"


class ShardedFolder(CheckpointFormat):
    """A folder in which each rank writes its shards of a sharded model, and rank 0 writes the rest."""

    suffix = ".dcp"

    def saves(self, model: torch.nn.Module) -> bool:
        return is_sharded(model)

    def reads(self, path: Path) -> bool:
        return path.is_dir()

    def write(self, path: Path, content: dict[str, Any]) -> None:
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
            raise cannot_save(path, next(iter(error.failures.values()))[0]) from error
        on_main_rank(path, lambda: _publish(partial, path, rest))

    def read(self, path: Path, current: Mapping[str, Any]) -> dict[str, Any]:
        import torch.distributed.checkpoint as dcp

        content, tensors = TorchFile().read(path / _UNSHARDED_PART, current), {}
        stored: Any = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        # What to read follows from what was stored: a head that no step has used has no optimiser state.
        for key, description in stored.items():
            part, _, name = key.partition("/")
            name, _, entry = name.rpartition("/") if part == "optimizer" else (name, "", "")
            size, dtype = description.size, description.properties.dtype
            like = current[name] if name in current and current[name].shape == size else torch.empty(size)
            tensors[key] = torch.empty_like(like, dtype=dtype)
            if part == "optimizer":
                content[part].setdefault(name, {})[entry] = tensors[key]
            else:
                content[part][name] = tensors[key]
        dcp.load(tensors, checkpoint_id=path, no_dist=not comm.has_process_group())
        return content


def _publish(partial: Path, path: Path, rest: dict[str, Any]) -> None:
    save_file(partial / _UNSHARDED_PART, rest)
    replaced = path.with_name(f".{path.name}.old{PARTIAL_SUFFIX}")
    remove(replaced)
    if path.exists():
        path.rename(replaced)
    partial.rename(path)
    remove(replaced)

"""A model whose checkpoints hold a digest of what each step saw, so that a lost or repeated sample shows."""

import time
from typing import Any

import numpy as np
import torch

from uniloader import DATASETS, MODELS, TASKS, CfgNode, Record, Sample
from uniloader.engine import get_event_storage
from uniloader.utils import comm
from uniloader.utils.keyed import hash_key


@DATASETS.register()
class Noise:
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Record:
        time.sleep(0.001)  # so that a worker is often killed in the middle of a sample
        return Record(
            key=str(index), image=np.random.default_rng(index).integers(0, 256, (16, 16, 3), np.uint8)
        )


@TASKS.register()
class Witnessed:
    requires = ("image",)

    def encode(self, sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
        return {"trace": f"{sample.record.key} {sample.image.tobytes().hex()}"}

    def collate(self, items: list[dict[str, Any]]) -> dict[str, Any]:
        return {"traces": [item["trace"] for item in items]}


@MODELS.register()
class Witness(torch.nn.Module):
    def __init__(self, root_cfg: CfgNode) -> None:
        super().__init__()
        self.progress = f"{root_cfg.OUTPUT_DIR}/progress"
        self.heads = torch.nn.ModuleDict({name: torch.nn.Linear(3, 1) for name in root_cfg.TASKS})
        self.register_buffer("digests", torch.zeros(root_cfg.SOLVER.MAX_ITER, dtype=torch.int64))
        self.register_buffer("ballast", torch.zeros(2_000_000))  # a save lasts long enough to be hit

    def forward(self, task_name: str, batch: dict[str, Any]) -> dict[str, Any]:
        traces = [trace for rank in comm.all_gather(batch["traces"]) for trace in rank]
        self.digests[get_event_storage().iter] += hash_key(task_name, *traces) >> 16
        if comm.is_main_process():
            with open(self.progress, "ab") as file:
                file.write(b".")
        errors = self.heads[task_name](batch["images"].mean((2, 3))) - 1
        return {"loss": (errors.square().sum(), len(errors))}

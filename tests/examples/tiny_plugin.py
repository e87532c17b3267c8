"""Data that needs no tokenizer, and a model that notes what it is given."""

import json
import os
import signal
from pathlib import Path

import torch

from uniloader import DATASETS, MODELS, TASKS, Record


@DATASETS.register()
class TinyNumbers:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return Record(key=str(index))


@TASKS.register()
class TinyNumber:
    requires = ()

    def encode(self, sample, rng):
        return {"number": int(sample.record.key) / 40 + rng.random()}

    def collate(self, items):
        return {"numbers": torch.tensor([[item["number"]] for item in items])}


@MODELS.register()
class TinyWitness(torch.nn.Module):
    """It has dropout and a head per task, and kills its process when given one batch more than `survives`."""

    def __init__(self, root_cfg, survives: int = -1):
        super().__init__()
        self.notes = Path(root_cfg.OUTPUT_DIR, f"seen_{os.environ.get('RANK', 0)}.jsonl")
        self.survives = survives
        self.stem = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.3))
        self.heads = torch.nn.ModuleDict({name: torch.nn.Linear(8, 1) for name in root_cfg.TASKS})

    def forward(self, task_name, batch):
        if self.survives == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        self.survives -= 1
        weights = torch.nn.utils.parameters_to_vector(self.parameters()).tolist()
        with self.notes.open("a") as file:
            file.write(json.dumps({"task": task_name, "keys": batch["keys"], "weights": weights}) + "\n")
        errors = self.heads[task_name](self.stem(batch["numbers"])) - batch["numbers"]
        return {"squared": (errors.square().sum(), len(errors)), "absolute": errors.abs().mean()}

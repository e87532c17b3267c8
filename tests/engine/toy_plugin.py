"""A dataset, sampler, transform, task, model and evaluator from outside the package. They start quickly."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import torch

from uniloader import DATASETS, EVALUATORS, MODELS, SAMPLERS, TASKS, TRANSFORMS, Record
from uniloader.engine import get_event_storage
from uniloader.evaluation import DatasetEvaluator
from uniloader.utils import comm


@DATASETS.register()
class ToyColours:
    def __init__(self, size: int = 48):
        self.size = size

    def __len__(self):
        return self.size

    def shard_sizes(self):
        return [min(6, self.size - first) for first in range(0, self.size, 6)]

    def __getitem__(self, index):
        image = np.random.default_rng(index).integers(0, 256, (4, 4, 3), dtype=np.uint8)
        return Record(key=str(index), image=image, extra={"length": 1 + index % 3})


@SAMPLERS.register()
class ToyBackwards:
    def __init__(self, dataset):
        self.size = len(dataset)

    def __len__(self):
        return self.size

    def order(self, pass_index, rng):
        return range(self.size)[::-1]


@TRANSFORMS.register()
class ToyNoise:
    def __call__(self, sample, rng):
        sample.image = sample.image ^ np.uint8(np.random.randint(4))
        return sample

    def for_test(self):
        return None


@TASKS.register()
class ToyBrightness:
    """Each sample counts one to three times, so that counts differ between batches and ranks."""

    requires = ("image",)
    default_evaluator = "ToyError"

    def encode(self, sample, rng):
        return {"target": sample.image.mean() / 255, "weight": sample.record.extra.get("length", 1)}

    def collate(self, items):
        return {name: torch.tensor([float(item[name]) for item in items]) for name in ("target", "weight")}


@EVALUATORS.register()
class ToyError(DatasetEvaluator):
    def per_sample(self, batch, outputs):
        return (outputs - batch["target"]).abs().tolist()

    def summarize(self, samples):
        return {"error": round(float(np.mean([s.result for s in samples])), 5), "count": len(samples)}


class Block(torch.nn.Module):
    def __init__(self, noisy):
        super().__init__()
        noise = [torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.2)] if noisy else []
        self.layers = torch.nn.Sequential(torch.nn.Linear(16, 16), *noise, torch.nn.Tanh())

    def forward(self, features):
        return features + self.layers(features)


@MODELS.register()
class ToyModel(torch.nn.Module):
    """It notes what each rank saw. TOY_SIGNAL="step signal target" makes rank 0 send that signal there."""

    def __init__(self, root_cfg, noisy: bool = False, width: int = 1):
        super().__init__()
        self.folder = Path(root_cfg.OUTPUT_DIR)
        self.stem = torch.nn.Linear(48, 16)
        self.blocks = torch.nn.Sequential(Block(noisy), Block(noisy))
        self.heads = torch.nn.ModuleDict({name: torch.nn.Linear(16, width) for name in root_cfg.TASKS})

    def forward(self, task_name, batch):
        if torch.is_grad_enabled():
            self.note(task_name, batch)
        errors = self.estimate(task_name, batch) - batch["target"]
        losses = {"squared": ((errors**2 * batch["weight"]).sum(), batch["weight"].sum())}
        if task_name == "two_losses":
            losses["heavy"] = (errors[batch["weight"] > 2].abs().sum(), (batch["weight"] > 2).sum())
        return losses

    def predict(self, task_name, batch):
        for _ in range(comm.get_rank()):  # as with generated texts, ranks do unequal amounts of work
            self.estimate(task_name, batch)
        return self.estimate(task_name, batch)

    def estimate(self, task_name, batch):
        return self.heads[task_name](self.blocks(self.stem(batch["images"].flatten(1))))[:, 0]

    def note(self, task_name, batch):
        step = get_event_storage().iter
        line = {"step": step, "rank": comm.get_rank(), "task": task_name, "keys": batch["keys"]}
        with open(self.folder / "seen.jsonl", "a") as file:
            file.write(json.dumps(line) + "\n")
        when, name, target = os.environ.get("TOY_SIGNAL", "-1 - -").split()
        is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
        if step == int(when) and comm.is_main_process() and is_first_attempt:
            os.kill({"group": 0, "rank": os.getpid(), "launcher": os.getppid()}[target], signal.Signals[name])

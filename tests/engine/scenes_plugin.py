"""Records that serve every built-in task, and a user's task, head and model, for the predictor's tests."""

import os

import numpy as np
import torch

from uniloader import DATASETS, HEADS, MODELS, TASKS, Metadata, Record
from uniloader.config import DataPath

print("a plugin that prints")


@DATASETS.register()
class AnnotatedScenes:
    metadata = Metadata(
        class_names=("__background__", "cat", "dog"),
        predicate_names=("__background__", "on", "under"),
        extra={"unit": 3.0},
    )

    def __init__(self, root: DataPath):
        self.files = [os.path.join(root, name) for name in sorted(os.listdir(root))]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, n):
        regions = {
            "boxes": [[2, 2, 20, 30], [30, 8, 60, 40]],
            "labels": [1, 2],
            "relations": [[0, 1, 1 + n % 2]],
        }
        return Record(
            key=n,
            image=self.files[n],
            captions=[f"a cat {n} b c d e f g h dog", f"dog {n}"],
            question="a b ?",
            choices=["cat", "dog", "run"],
            answer=n % 3,
            referent=n % 2,
            **{name: np.array(rows) for name, rows in regions.items()},
        )


@TASKS.register()
class CountBoxes:
    requires = ("image", "boxes")
    default_head = "BrightnessHead"

    def encode(self, sample, rng):
        return {"count": len(sample.boxes)}

    def collate(self, items):
        return {"counts": torch.tensor([item["count"] for item in items])}


@HEADS.register()
class BrightnessHead(torch.nn.Module):
    def __init__(self, metadata, in_units: bool = False):
        super().__init__()
        self.unit = metadata.extra.get("unit", 1.0) if in_units else 1.0

    def predict(self, batch):
        return self.unit * batch["images"].flatten(1).mean(1)


@MODELS.register()
class ColourModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3)

    def forward(self, task_name, batch):
        scores = self.predict(task_name, batch)["class_scores"]
        return {"loss": torch.nn.functional.cross_entropy(scores, batch["labels"])}

    def predict(self, task_name, batch):
        return {
            "class_scores": self.linear(
                batch["images"].mean((-1, -2)).reshape(len(batch["keys"]), -1, 3).mean(1)
            )
        }

"""A dataset format, a transform, and a task with its head and evaluator, all from outside the package."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch import nn

from uniloader import DATASETS, EVALUATORS, HEADS, TASKS, TRANSFORMS, DataError, Record, Sample
from uniloader.config import DataPath
from uniloader.evaluation import DatasetEvaluator
from uniloader.modeling import Encoders
from uniloader.structures import Batch


@DATASETS.register()
class YoloFolder:
    """`images/x.jpg` with `labels/x.txt`, whose lines are a class, then centre and size from 0 to 1."""

    def __init__(self, root: DataPath) -> None:
        self.files = sorted(Path(root, "images").iterdir())

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Record:
        image = self.files[index]
        source = image.parents[1] / "labels" / f"{image.stem}.txt"
        try:
            lines = source.read_text().strip().splitlines()
            rows = np.array([line.split() for line in lines], dtype=float).reshape(len(lines), 5)
        except ValueError as error:  # a DataError is one bad sample; anything else would stop the run
            raise DataError(f"{source} is malformed. Write five numbers on each line.") from error
        with Image.open(image) as header:  # the loader decodes the pixels, later
            scale = header.size * 2
        centres, halves = rows[:, 1:3], rows[:, 3:] / 2
        boxes = np.hstack([centres - halves, centres + halves]) * scale
        labels = rows[:, 0].astype(int) + 1  # 0 is the background
        return Record(key=image.stem, source=str(source), image=image, boxes=boxes, labels=labels)


@TRANSFORMS.register()
class ShuffleChannels:
    """Recolours a share `prob` of the training images."""

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = prob

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        if rng.random() < self.prob:
            sample.image = sample.image[..., rng.permutation(3)]
        return sample

    def for_test(self) -> None:
        return None


@TASKS.register()
class Counting:
    """How many objects does an image show? The batch has the answers as `counts`."""

    requires = ("image", "boxes")
    default_head = "CountingHead"
    default_evaluator = "CountingEvaluator"

    def encode(self, sample: Sample, rng: Generator) -> dict[str, Any]:
        return {"count": len(sample.boxes)}  # the sample's, not the record's: a crop may have removed some

    def collate(self, items: list[dict[str, Any]]) -> Batch:
        return {"counts": torch.tensor([item["count"] for item in items], dtype=torch.float32)}


@HEADS.register()
class CountingHead(nn.Module):
    """Regresses the count from the image's mean features, through `dim` hidden units."""

    def __init__(self, encoders: Encoders, dim: int = 64) -> None:
        super().__init__()
        self.encoders = encoders
        self.regress = nn.Sequential(nn.Linear(encoders.image_dim, dim), nn.GELU(), nn.Linear(dim, 1))

    def forward(self, batch: Batch) -> dict[str, Any]:
        errors = self.predict(batch) - batch["counts"]
        return {"loss_count": (errors.square().sum(), len(errors))}

    def predict(self, batch: Batch) -> torch.Tensor:
        return self.regress(self.encoders.images(batch).pooled())[:, 0]


@EVALUATORS.register()
class CountingEvaluator(DatasetEvaluator):
    """The mean absolute error of the rounded counts, and the percentage that are right."""

    def per_sample(self, batch: Batch, outputs: torch.Tensor) -> list[float]:
        return (outputs.round() - batch["counts"]).tolist()

    def summarize(self, samples: list[Any]) -> dict[str, float]:
        self.write_json("errors.json", {sample.key: sample.result for sample in samples})
        errors = np.abs([sample.result for sample in samples])
        return {"MAE": errors.mean(), "accuracy": 100 * (errors == 0).mean()}

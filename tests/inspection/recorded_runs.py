"""A small run whose model keeps what it receives, for replays to be compared with."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from uniloader.cli import main

IMAGES = 12


class Run:
    def __init__(self, folder, captions=("a cat", "two dogs"), name="{}.png"):
        self.folder, self.output, self.config = folder, folder / "run", folder / "config.yaml"
        self.listing, self.image_files = folder / "records.json", []
        rng, rows = np.random.default_rng(0), []
        for number in range(IMAGES):
            self.image_files.append(folder / name.format(number))
            Image.fromarray(rng.integers(256, size=(40, 48 + number, 3), dtype=np.uint8)).save(
                self.image_files[-1]
            )
            rows.append(
                {
                    "key": self.image_files[-1].stem,
                    "image": str(self.image_files[-1]),
                    "captions": [f"{caption} {number}" for caption in captions],
                    "boxes": [[4, 4, 30, 30], [16, 10, 44, 36]],
                    "labels": [1, 2],
                    "relations": [[0, 1, 2]],
                }
            )
        self.listing.write_text(json.dumps(rows))
        self.document = {
            "IMPORTS": [str(Path(__file__).with_name("recorded_parts.py"))],
            "OUTPUT_DIR": str(self.output),
            "TOKENIZER": "Letters",
            "DATALOADER": {"NUM_WORKERS": 0, "MAX_FAILURE_RATE": 1.0},
            "SOLVER": {"MAX_ITER": 6, "CHECKPOINT_PERIOD": 4},
            "DATASETS": {"images": {"NAME": "ListedImages", "FILE": str(self.listing)}},
            "TASK_DEFAULTS": {
                "BATCH_SIZE": 4,
                "TRAIN": "images",
                "TRANSFORMS": [{"NAME": "RandomCrop", "SIZE": 32}, "RandomFlip", "Normalize"],
            },
            "TASKS": {"caption": {"TYPE": "Caption"}, "mlm": {"TYPE": "MaskedLM"}},
        }

    def config_file(self):
        self.config.write_text(json.dumps(self.document))
        return str(self.config)

    def arguments(self, name, *overrides):
        """Of `uniloader train`, for an attempt whose batches are kept under `name`."""
        model = ["MODEL.NAME", "Recorder", "MODEL.FOLDER", str(self.folder / name)]
        return ["train", "--config-file", self.config_file(), "--resume", *model, *map(str, overrides)]

    def train(self, name, *overrides):
        assert main(self.arguments(name, *overrides)) == 0

    def replay(self, step, *flags):
        return main(["replay", "--run", str(self.output), "--step", str(step), *map(str, flags)])

    def tensors(self, step, *flags):
        assert self.replay(step, "--output", self.folder / "step.pt", *flags) == 0
        return torch.load(self.folder / "step.pt", weights_only=True)

    def check(self, name, step, *flags):
        """Assert that the replay is what the attempt `name` received, and return it."""
        replayed, files = self.tensors(step, *flags), sorted((self.folder / name).glob(f"{step}-*"))
        entries = [entry for rank in sorted(replayed["ranks"]) for entry in replayed["ranks"][rank]]
        assert replayed["verified"]
        assert len(entries) == len(files) > 0
        for entry, file in zip(entries, files, strict=True):
            task, received = torch.load(file, weights_only=True)
            rebuilt = dict(entry["batch"])
            assert replayed["task"] == task
            assert rebuilt.pop("keys") == received.pop("keys") == [s["key"] for s in entry["samples"]]
            torch.testing.assert_close(rebuilt, received, rtol=0, atol=0)
        return replayed


def samples_of(replayed):
    return [sample for batches in replayed["ranks"].values() for one in batches for sample in one["samples"]]

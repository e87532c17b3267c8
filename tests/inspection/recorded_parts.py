"""Components for IMPORTS: listed images, a tokenizer of letters, and a model that keeps its batches."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import torch

from uniloader import DATASETS, MODELS, TASKS, TOKENIZERS, Metadata, Record
from uniloader.engine import get_event_storage
from uniloader.utils import comm


@DATASETS.register()
class ListedImages:
    """The rows of a JSON file are the arguments of records."""

    def __init__(self, file: str, names: tuple[str, ...] = ("none", "cat", "dog")):
        self.file, self.rows = file, json.loads(Path(file).read_text())
        self.metadata = Metadata(class_names=names, predicate_names=names)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        if os.path.exists(f"{row.get('image')}.crashes"):
            os.kill(os.getpid(), signal.SIGKILL)
        return Record(source=f"{self.file}, row {index}", **row)


@TOKENIZERS.register()
class Letters:
    vocab_size, pad_id, mask_id = 256, 0, 3
    prefix_ids, suffix_ids, special_ids = [1], [2], frozenset(range(4))

    def tokenize(self, text):
        return [ord(letter) % 256 for letter in text], list(range(len(text)))

    def decode(self, ids):
        return "".join(chr(token) for token in ids if token not in self.special_ids)


@TASKS.register()
class OddValues:
    requires = ("image",)

    def encode(self, sample, rng):
        return {"note": sample.text, "score": rng.random(), "path": Path(sample.record.key)}

    def collate(self, items):
        batch = {name: [item[name] for item in items] for name in items[0]}
        return {**batch, "score": np.array(batch["score"]), "<i>whole</i>": 7}


@MODELS.register()
class Recorder(torch.nn.Module):
    """Saves each batch as `folder/step-rank-n.pt`. It fails at the step `nan_at`, and dies at `kill_at`."""

    def __init__(self, folder: str, nan_at: int = -1, kill_at: int = -1):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.folder, self.nan_at, self.kill_at = Path(folder), nan_at, kill_at

    def forward(self, task_name, batch):
        step = get_event_storage().iter
        if step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        self.folder.mkdir(exist_ok=True)
        name = f"{step}-{comm.get_rank()}-"
        torch.save((task_name, batch), self.folder / f"{name}{len(list(self.folder.glob(f'{name}*')))}.pt")
        return {"loss": self.weight * (float("nan") if step == self.nan_at else len(task_name) ** 2)}

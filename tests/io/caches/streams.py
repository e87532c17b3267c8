"""A task with no text over a list of records, and images that survive shrinking."""

import io
import itertools

import numpy as np
import torch
from PIL import Image

from uniloader import DATASETS, TASKS, Record, build_train_loader, get_cfg

CACHES = ["OriginalCache", "ResizedCache", "DecodedCache"]
EXAMPLE = [
    {"NAME": "ResizeShortestEdge", "SIZE": 32, "INTERPOLATION": "bicubic"},
    {"NAME": "RandomCrop", "SIZE": 32},
    "RandomFlip",
]
RECORDS = []


@DATASETS.register()
class CachedRecords:
    def __init__(self):
        self.records = list(RECORDS)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]


@TASKS.register()
class CachedPixels:
    requires = ("image",)

    def encode(self, sample, rng):
        return {"boxes": None if sample.boxes is None else sample.boxes.tolist()}

    def collate(self, items):
        return {"boxes": [item["boxes"] for item in items]}


def image_bytes(seed, size=(96, 130), kind="JPEG", **options):
    """Smooth and different for each seed. As a BMP, its file's size does not depend on the seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    Image.fromarray(coarse).resize(size[::-1], Image.BICUBIC).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def write_images(folder, count=8, first_seed=0, kind="JPEG"):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_bytes(image_bytes(first_seed + number, (96, 130) if number % 2 else (141, 90), kind))
    return [str(path) for path in paths]


def config(folder, data, cache=None, transforms=EXAMPLE, **loader):
    """`data` is a dataset's mapping, or a list of records or of their images."""
    if isinstance(data, list):
        RECORDS[:] = [r if isinstance(r, Record) else Record(key=n, image=r) for n, r in enumerate(data)]
        data = "CachedRecords"
    task = {"TYPE": "CachedPixels", "TRAIN": data, "TEST": {"val": data}, "BATCH_SIZE": 4}
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {
            "OUTPUT_DIR": str(folder / "output"),
            "DATALOADER": {"NUM_WORKERS": 0, **loader},
            "TASKS": {"t": {**task, "TRANSFORMS": transforms, "CACHE": cache}},
        }
    )
    return cfg


def batches(cfg, count=2):
    with build_train_loader(cfg) as loader:
        return [batch for _, batch in itertools.islice(loader, count)]


def images(cfg, count=2):
    return torch.cat([batch["images"] for batch in batches(cfg, count)])


def from_source(folder, data, cache, count=2):
    """The images through a cache that holds nothing and has no room."""
    return images(config(folder, data, {"NAME": cache, "MAX_GB": 0, "FOLDER": str(folder / "none")}), count)


def psnr(first, second):
    return 10 * np.log10(255**2 / max(1e-9, (first.float() - second.float()).square().mean().item()))

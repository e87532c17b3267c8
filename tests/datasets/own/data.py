"""Users' data as they have it, and what a config makes of it."""

import enum
from pathlib import Path

import numpy as np
from PIL import Image

from tests.loader.parts import config
from uniloader.loader.run_setup import RunSetup

CLASSES = ["blue_jay", "cat", "dog"]


class BoxMode(enum.IntEnum):
    XYXY_ABS, XYWH_ABS, XYXY_REL, XYWH_REL, XYWHA_ABS = range(5)


def picture(number, label=0):
    """Noise, with its class's colour."""
    pixels = np.random.default_rng(number).integers(0, 128, (20, 24, 3), dtype=np.uint8)
    pixels[..., label] += 127
    return Image.fromarray(pixels)


def write_folder(root, each=4):
    for label, name in enumerate(CLASSES):
        (root / name).mkdir(parents=True)
        for number in range(each):
            picture(label * each + number, label).save(root / name / f"{number}.png")
    return root


def load_dicts(root):
    """As in detectron2's tutorial."""
    return [
        {
            "file_name": str(file),
            "image_id": number,
            "height": 20,
            "width": 24,
            "caption": f"a {file.parent.name}",
            "annotations": [
                {
                    "bbox": [2, 3, 8, 9],
                    "bbox_mode": BoxMode.XYWH_ABS,
                    "category_id": CLASSES.index(file.parent.name),
                }
            ],
        }
        for number, file in enumerate(sorted(Path(root).glob("*/*.png")))
    ]


def config_of(folder, data, task=(), **loader_options):
    cfg = config(folder / "run", {}, **loader_options)
    cfg.TASKS = {"t": {"TYPE": "Echo", "TRAIN": data, "TEST": {"val": data}, "BATCH_SIZE": 6, **dict(task)}}
    return cfg


def built(folder, data):
    return RunSetup(config_of(folder, data)).task("t").dataset

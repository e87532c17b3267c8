"""Configs with a processor, over a few images of different sizes."""

import json

import numpy as np
from PIL import Image

from uniloader import get_cfg

CAPTIONS = [
    ["a red cat", "the cat"],
    ["a dog on the left of a small blue car"],
    ["bird"],
    ["one large circle"],
]


def config(folder, path, task, captions=CAPTIONS, **more):
    """One task `t`, whose record n has the key n and the image `n.png`."""
    lines = []
    for key, texts in enumerate(captions):
        noise = np.random.default_rng(key).integers(0, 256, (40 + 30 * key, 90, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"{key}.png")
        lines.append(json.dumps({"id": key, "img_path": f"{key}.png", "sentences": texts}))
    (folder / "data.jsonl").write_text("\n".join(lines))
    task = task if isinstance(task, dict) and "TYPE" in task else {"TYPE": task}
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {
            "DATA_ROOT": str(folder),
            "OUTPUT_DIR": str(folder / "run"),
            "TOKENIZER": {"PATH": str(folder / "never-loaded")},
            "PROCESSOR": {"PATH": str(path)},
            "DATALOADER": {"NUM_WORKERS": 0, "SYNC": "seed"},
            "DATASETS": {"data": {"NAME": "FlickrCaptions", "ANNOTATIONS": "data.jsonl"}},
            "TASKS": {"t": {"TRAIN": "data", "TEST": {"val": "data"}, "BATCH_SIZE": len(captions), **task}},
        }
    )
    cfg.merge_from_other_cfg(more)
    return cfg


def images_of(folder, batch):
    return [Image.open(folder / f"{key}.png") for key in batch["keys"]]

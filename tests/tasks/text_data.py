"""Configs over a few captioned images, for the tests of the text tasks."""

import json

from PIL import Image

from tests.text.vocabularies import write_bert
from uniloader import Record, Sample, build_test_loader, build_train_loader, get_cfg


def sample_of(*texts, **fields):
    record = Record(key="k", captions=texts, **fields)
    return Sample(record=record, text=texts[0], texts=list(texts))


def config(folder, task, captions, **more):
    """One task `t`, on a record for each (image number, captions)."""
    lines = []
    for key, (number, texts) in enumerate(captions):
        Image.new("RGB", (12, 8), (number, 0, 0)).save(folder / f"{number}.png")
        lines.append(json.dumps({"id": key, "img_path": f"{number}.png", "sentences": texts}))
    (folder / "data.jsonl").write_text("\n".join(lines))
    data = {"NAME": "FlickrCaptions", "ANNOTATIONS": "data.jsonl"}
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {
            "DATA_ROOT": str(folder),
            "TOKENIZER": {"PATH": write_bert(folder / "bert")},
            "DATALOADER": {"NUM_WORKERS": 0, "SYNC": "seed"},
            "DATASETS": {"data": data},
            "TASKS": {"t": {"TRAIN": "data", "TEST": {"val": "data"}, "BATCH_SIZE": 2, **task}},
        }
    )
    cfg.merge_from_other_cfg(more)
    return cfg


def train_batches(cfg, count=1, **ranks):
    with build_train_loader(cfg, **ranks) as loader:
        return [batch for _, (_, batch) in zip(range(count), loader, strict=False)]


def evaluation_batches(cfg, **ranks):
    return list(build_test_loader(cfg, "t", "val", **ranks))

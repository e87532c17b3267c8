"""The same records, written in every format, reach a model as the same tensors."""

import base64
import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from tests.datasets.caption_files import PAIRS, WRITERS, dump
from uniloader import TOKENIZERS, Record, build_test_loader, build_train_loader, get_cfg
from uniloader.datasets.shards.arrow_chunks import ArrowChunks

WRITTEN = {
    **{name: {"NAME": name, "ANNOTATIONS": name, "IMAGE_ROOT": "."} for name in WRITERS},
    "ImageFolder": {"NAME": "ImageFolder", "ROOT": "."},
    "TsvDataset": {"NAME": "TsvDataset", "YAML": "set.yaml"},
    "WebDataset": {"NAME": "WebDataset", "FILES": "0.tar"},
    "ParquetDataset": {"NAME": "ParquetDataset", "FILES": "rows.parquet"},
    "ArrowChunks": {"NAME": "ArrowChunks", "FILES": "chunks/*.pa"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    (folder / "sub").mkdir()
    rng, rows = np.random.default_rng(0), []
    for i, (name, text) in enumerate(PAIRS.items()):
        Image.fromarray(rng.integers(0, 256, (20 + i, 24, 3), np.uint8)).save(folder / name)
        rows.append((str(i), name, (folder / name).read_bytes(), text))
    files = {name: write(PAIRS) for name, write in WRITERS.items()}
    files["metadata.jsonl"] = "".join(dump({"file_name": name, "text": text}) for name, text in PAIRS.items())
    files["set.yaml"] = "img: img.tsv\ncaption: cap.tsv\n"
    files["img.tsv"] = "".join(f"{key}\t{base64.b64encode(jpeg).decode()}\n" for key, _, jpeg, _ in rows)
    files["cap.tsv"] = "".join(f"{key}\t{dump([{'caption': text}])}" for key, _, _, text in rows)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    with tarfile.open(folder / "0.tar", "w") as tar:
        for key, _, jpeg, text in rows:
            for field, data in [("jpg", jpeg), ("txt", text.encode())]:
                member = tarfile.TarInfo(f"{key}.{field}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    cells = [{"image": {"bytes": jpeg, "path": name}, "text": text} for _, name, jpeg, text in rows]
    pyarrow.parquet.write_table(pa.Table.from_pylist(cells), folder / "rows.parquet", row_group_size=2)
    records = [Record(key=key, image=jpeg, captions=[text]) for key, _, jpeg, text in rows]
    ArrowChunks.write(records, folder / "chunks", chunk_size=2)
    return folder


class CodePoints:
    """A tokenizer that loses nothing, so that equal ids mean equal texts."""

    vocab_size, pad_id, mask_id = 0x3000, 0, None
    prefix_ids, suffix_ids, special_ids = [1], [2], frozenset({0, 1, 2})

    def tokenize(self, text):
        return [ord(character) for character in text], list(range(len(text)))

    def decode(self, ids):
        return "".join(chr(i) for i in ids if i not in self.special_ids)


@pytest.fixture
def config(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(TOKENIZERS._obj_map, "CodePoints", CodePoints)

    def config(**task):
        cfg = get_cfg()
        task = {
            "TYPE": "Retrieval",
            "BATCH_SIZE": 3,
            "TRANSFORMS": [{"NAME": "CenterCrop", "SIZE": 20}],
            **task,
        }
        cfg.merge_from_other_cfg(
            {
                "DATA_ROOT": str(folder),
                "OUTPUT_DIR": str(tmp_path),
                "TOKENIZER": "CodePoints",
                "DATALOADER": {"NUM_WORKERS": 0},
                "TASKS": {"t": task},
            }
        )
        return cfg

    return config


@pytest.mark.parametrize("name", WRITTEN)
def test_evaluation_samples_are_identical(folder, config, name):
    (batch,) = build_test_loader(config(TEST={"val": WRITTEN[name]}), "t", "val")
    (reference,) = build_test_loader(config(TEST={"val": WRITTEN["CocoCaptions"]}), "t", "val")
    assert batch.keys() == reference.keys()
    for key in ("images", "image_sizes", "original_sizes", "input_ids", "attention_mask", "text_to_image"):
        assert torch.equal(batch[key], reference[key]), key
    assert [CodePoints().decode(ids) for ids in batch["input_ids"].tolist()] == list(PAIRS.values())
    stored = np.asarray(Image.open(folder / "1.jpg"))
    assert np.array_equal(batch["images"][0].permute(1, 2, 0), stored[:, 2:22])


@pytest.mark.parametrize(
    "sampler", [None, "LimitedSampler", "ShardShuffleSampler", "NodeSplitSampler", "NodeDistributedSampler"]
)
def test_two_ranks_share_each_pass_over_a_subset_of_mixed_formats(config, sampler):
    data = {"NAME": "Subset", "DATASET": [WRITTEN["ParquetDataset"], WRITTEN["SbuCaptions"]], "COUNT": 4}
    cfg = config(TRAIN=data, BATCH_SIZE=2, **({"SAMPLER": sampler} if sampler else {}))
    with build_train_loader(cfg, 0, 2) as first, build_train_loader(cfg, 1, 2) as second:
        steps = [a["keys"] + b["keys"] for _, (_, a), (_, b) in zip(range(4), first, second, strict=False)]
    assert len({*steps[0], *steps[1]}) == 4
    assert {*steps[0], *steps[1]} == {*steps[2], *steps[3]}

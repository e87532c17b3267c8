"""Formats with their default options, from a config to batches and scores."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.io.containers import b64, jpeg, write_tar, write_tsv, write_zip
from tests.io.video.painted import numbers_in, write_video
from uniloader import Record, build_test_loader, build_train_loader, get_cfg
from uniloader.datasets.shards.arrow_chunks import ArrowChunks
from uniloader.datasets.shards.parquet import ParquetDataset
from uniloader.datasets.tsv.lavender import TsvDataset
from uniloader.evaluation import CaptionEvaluator

TSV = {"NAME": "TsvDataset", "YAML": "t.yaml"}


def config(root, data, batch_size=2):
    (root / "bert").mkdir(exist_ok=True)
    (root / "bert/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ndog\n")
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {
            "DATA_ROOT": str(root),
            "OUTPUT_DIR": str(root / "output"),
            "TOKENIZER": {"PATH": str(root / "bert")},
            "DATALOADER": {"NUM_WORKERS": 0},
            "TASKS": {"t": {"TYPE": "Caption", "BATCH_SIZE": batch_size, "TRAIN": data, "TEST": {"v": data}}},
        }
    )
    return cfg


def scores(root, data, answers):
    """The scores of `answers`, by record key, and the ids in the file of predictions."""
    loader = build_test_loader(config(root, data), "t", "v")
    evaluator = CaptionEvaluator(root / "output", loader.dataset.metadata)
    for batch in loader:
        evaluator.process(batch, [answers[key] for key in batch["keys"]])
    found = evaluator.evaluate()
    return found, [entry["image_id"] for entry in json.loads((root / "output/captions.json").read_text())]


def write_references(root, captions):
    annotations = [{"image_id": name, "caption": text} for name, text in captions.items()]
    (root / "t_caption_coco_format.json").write_text(json.dumps({"annotations": annotations}))


@pytest.mark.parametrize("ids", [("a", 7), ("0.cap.tsv_a", "1.cap.tsv_7")])
@pytest.mark.parametrize("subset", [False, True])
def test_references_of_a_composite_tsv(tmp_path, ids, subset):
    for shard, key in enumerate("a7"):
        write_tsv(tmp_path / f"{shard}.img.tsv", [[key, b64(shard)]])
        write_tsv(tmp_path / f"{shard}.cap.tsv", [[key, [{"caption": "x"}, {"caption": "y"}]]])
    (tmp_path / "img.list").write_text("0.img.tsv\n1.img.tsv\n")
    (tmp_path / "cap.list").write_text("0.cap.tsv\n1.cap.tsv\n")
    (tmp_path / "lines.tsv").write_text("0\t0\t0\n0\t0\t1\n1\t0\t1\n1\t0\t0\n")
    (tmp_path / "t.yaml").write_text(
        "{composite: true, img: img.list, caption: cap.list, caption_linelist: lines.tsv}"
    )
    write_references(tmp_path, dict(zip(ids, ["one dog", "two cats"], strict=True)))
    answers = {"0.cap.tsv_a": "one dog", "1.cap.tsv_7": "two cats"}
    answers.update({f"{key}#1": text for key, text in answers.items()})
    data = {"NAME": "Subset", "DATASET": TSV, "COUNT": 3} if subset else TSV
    found, written = scores(tmp_path, data, answers)
    assert (found["BLEU-2"], written) == (pytest.approx(1), list(ids))


def test_tsv_rows_that_name_a_video_play_each_caption_s_stretch(tmp_path):
    write_video(tmp_path / "v.mp4", 50)
    stretches = [{"caption": "x", "start": 0, "end": 1}, {"caption": "y", "start": 1, "end": 2}]
    write_tsv(tmp_path / "img.tsv", [["v.mp4", "v.mp4"]])
    write_tsv(tmp_path / "cap.tsv", [["v.mp4", stretches]])
    (tmp_path / "lines.tsv").write_text("0\t0\n0\t1\n")
    (tmp_path / "t.yaml").write_text("{img: img.tsv, caption: cap.tsv, caption_linelist: lines.tsv}")
    (batch,) = build_test_loader(config(tmp_path, TSV), "t", "v")
    assert [{number // 25 for number in numbers_in(clip)} for clip in batch["images"]] == [{0}, {1}]
    write_references(tmp_path, {"v.mp4": "a dog"})
    assert scores(tmp_path, TSV, {"v.mp4": "a dog", "v.mp4#1": "a dog"})[0]["BLEU-2"] == pytest.approx(1)


def test_a_tsv_without_captions_gets_predictions_and_no_scores(tmp_path):
    write_tsv(tmp_path / "img.tsv", [["a", b64(0)]])
    (tmp_path / "t.yaml").write_text("img: img.tsv")
    assert scores(tmp_path, TSV, {"a": "a dog"}) == ({}, ["a"])


def test_a_video_s_url_gives_no_credential_to_its_key(tmp_path):
    url = "http://me:hunter2@127.0.0.1/v.mp4?token=hunter2"
    write_tsv(tmp_path / "img.tsv", [[url, url]])
    (tmp_path / "t.yaml").write_text("img: img.tsv")
    pq.write_table(pa.table({"key": [url], "image": [url]}), tmp_path / "t.parquet")
    records = TsvDataset(str(tmp_path / "t.yaml"))[0], ParquetDataset(str(tmp_path / "t.parquet"))[0]
    assert {(r.key, r.video) for r in records} == {("http://127.0.0.1/v.mp4?token=***", url)}


VIDEO_DATA = {
    "zip": {"NAME": "TableCaptions", "ANNOTATIONS": "t.csv", "IMAGE_ROOT": "v.zip@"},
    "tar": {"NAME": "TableCaptions", "ANNOTATIONS": "t.csv", "IMAGE_ROOT": "v.tar@"},
    "shard": {"NAME": "WebDataset", "FILES": "v.tar"},
    "table beside its shard": {"NAME": "ParquetDataset", "FILES": "v.parquet"},
    "table of names": {"NAME": "ParquetDataset", "FILES": "names.parquet"},
    "table of bytes": {"NAME": "ParquetDataset", "FILES": "bytes.parquet"},
}


@pytest.mark.parametrize("data", VIDEO_DATA.values(), ids=VIDEO_DATA)
def test_videos_play_wherever_they_lie(tmp_path, data):
    write_video(tmp_path / "a.mp4", 4)
    video = (tmp_path / "a.mp4").read_bytes()
    (tmp_path / "t.csv").write_text("key,vid_key,video_id,sentence\nret0,msr0,a,dog\n")
    write_zip(tmp_path / "v.zip", {"a.mp4": video})
    write_tar(tmp_path / "v.tar", {"a.mp4": video, "a.txt": b"dog"})
    tables = {"v": {"key": ["a"]}, "names": {"file_name": ["a.mp4"]}, "bytes": {"Video": [video]}}
    for name, columns in tables.items():
        pq.write_table(pa.table({**columns, "caption": ["dog"]}), tmp_path / f"{name}.parquet")
    with build_train_loader(config(tmp_path, data, batch_size=1)) as loader:
        assert numbers_in(next(iter(loader))[1]["images"][0]) == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["ParquetDataset", "ArrowChunks"])
@pytest.mark.parametrize(("size", "group"), [(2, 1), (2, 100), (10, 3)])
def test_a_small_grouped_dataset_fills_each_pass(tmp_path, name, size, group):
    keys = [str(i) for i in range(size)]
    ArrowChunks.write((Record(key=k, image=jpeg(0), captions=["dog"]) for k in keys), tmp_path / "d", group)
    table = pa.table({"key": keys, "jpg": [jpeg(0)] * size, "caption": ["dog"] * size})
    pq.write_table(table, tmp_path / "d/t.parquet", group)
    with build_train_loader(config(tmp_path, {"NAME": name, "FILES": "d"})) as loader:
        batches = iter(loader)
        for _ in range(3):
            assert sorted(key for _ in range(size // 2) for key in next(batches)[1]["keys"]) == keys

"""The stream from a real S3 server equals the stream from the same files on disk."""

import itertools
import json
import threading
import time
import traceback
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.io.containers import b64, jpeg, write_tar, write_tsv, write_zip
from tests.io.s3_server import KEY, SECRET, S3Server, find_weed
from tests.io.video.painted import numbers_in, write_video
from uniloader import DataError, Record, build_test_loader, build_train_loader, get_cfg
from uniloader.datasets.shards.arrow_chunks import ArrowChunks
from uniloader.datasets.shards.parquet import ParquetDataset
from uniloader.io import storage
from uniloader.io.storage import settings
from uniloader.utils.errors import ResourceError

pytest.importorskip("s3fs", reason="needs the s3 extra")
pytestmark = pytest.mark.skipif(not find_weed(), reason="needs SeaweedFS's `weed`; .ci/run installs it")

COUNT = 8
DATA = {
    "files": {"NAME": "CocoCaptions", "ANNOTATIONS": "c.json", "IMAGE_ROOT": "images"},
    "zip": {"NAME": "CocoCaptions", "ANNOTATIONS": "all.zip@/c.json", "IMAGE_ROOT": "all.zip@/images"},
    "tsv": {"NAME": "TsvDataset", "YAML": "t.yaml"},
    "tar": {"NAME": "WebDataset", "FILES": "shards/{0..1}.tar"},
    "parquet": {"NAME": "ParquetDataset", "FILES": "*.parquet"},
    "chunks": {"NAME": "ArrowChunks", "FILES": "chunks"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("data"), range(COUNT)
    texts = [" ".join(["dog"] * (i + 1)) for i in ids]
    coco = {
        "images": [{"id": i, "file_name": f"{i}.jpg"} for i in ids],
        "annotations": [{"id": i, "image_id": i, "caption": texts[i]} for i in ids],
    }
    files = {"c.json": json.dumps(coco).encode(), **{f"images/{i}.jpg": jpeg(i) for i in ids}}
    files["bert/vocab.txt"] = b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ndog\n"
    files["bert/tokenizer_config.json"] = b'{"tokenizer_class": "BertTokenizer"}'
    for name in ("images", "shards", "bert"):
        (folder / name).mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    write_zip(folder / "all.zip", files)
    write_tsv(folder / "img.tsv", [[str(i), b64(i)] for i in ids])
    write_tsv(folder / "cap.tsv", [[str(i), [{"caption": texts[i]}]] for i in ids])
    (folder / "t.yaml").write_text("{img: img.tsv, caption: cap.tsv}")
    for shard in (0, 1):
        pairs = ([(f"{i}.jpg", jpeg(i)), (f"{i}.txt", texts[i].encode())] for i in ids[shard::2])
        write_tar(folder / f"shards/{shard}.tar", itertools.chain.from_iterable(pairs))
    pq.write_table(pa.table({"jpg": [jpeg(i) for i in ids], "text": texts}), folder / "t.parquet", 3)
    ArrowChunks.write(
        (Record(key=str(i), image=jpeg(i), captions=[texts[i]]) for i in ids), folder / "chunks", 3
    )
    clip = Path(write_video(folder / "videos/a.mp4", 4)).read_bytes()
    write_zip(folder / "videos.zip", {"a.mp4": clip})
    write_tar(folder / "videos.tar", {"a.mp4": clip, "a.txt": b"dog"})
    write_tsv(folder / "videos.tsv", [["videos/a.mp4"] * 2])
    (folder / "videos.yaml").write_text("img: videos.tsv")
    (folder / "videos.csv").write_text("video_id,sentence\na,dog\n")
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, folder):
    server = S3Server(tmp_path_factory.mktemp("weed"))
    server.start()
    try:
        server.upload(folder, "data")
        yield server
    finally:
        server.kill()


@pytest.fixture
def config(server, folder, tmp_path, monkeypatch):
    """The standard variables lead to the server, and so does the profile `lab`."""
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)

    def make(root, *overrides):
        cfg = get_cfg()
        cfg.merge_from_other_cfg(
            {
                "DATA_ROOT": str(root),
                "OUTPUT_DIR": str(tmp_path),
                "TOKENIZER": {"PATH": str(folder / "bert")},
                "STORAGE": {
                    "PATIENCE": 120,
                    "PROFILES": {"lab": {"ENDPOINT_URL": server.endpoint, "KEY": KEY, "SECRET": SECRET}},
                },
                "DATALOADER": {"MAX_FAILURE_RATE": 0},
                "TASK_DEFAULTS": {
                    "TYPE": "Caption",
                    "BATCH_SIZE": 4,
                    "TRANSFORMS": [{"NAME": "RandomCrop", "SIZE": 16}],
                },
                "TASKS": {name: {"TRAIN": dataset} for name, dataset in DATA.items()},
            }
        )
        cfg.merge_from_list(overrides)
        settings.StorageSettings.from_config(cfg).make_default()
        return cfg

    return make


def take(loader, steps):
    """Without `group_ids`, which are hashes of locations."""
    return [
        (task, {k: v.tolist() if torch.is_tensor(v) else v for k, v in batch.items() if k != "group_ids"})
        for task, batch in itertools.islice(loader, steps)
    ]


def local_stream(config, folder, steps):
    with build_train_loader(config(folder, "DATALOADER.NUM_WORKERS", "0")) as loader:
        stream = take(loader, steps)
        assert {task for task, _ in stream} == set(DATA)
        return stream, loader.state_dict()


@pytest.mark.parametrize(("root", "method"), [("s3://data", "fork"), ("lab:s3://data", "spawn")])
def test_the_stream_and_its_state_equal_the_local_ones(config, folder, monkeypatch, root, method):
    expected, state = local_stream(config, folder, 24)
    if root.startswith("lab:"):
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "only the profile is right")
    with build_train_loader(config(root, "DATALOADER.START_METHOD", method)) as loader:
        assert take(loader, 24) == expected
        assert loader.state_dict() == state


def test_five_seconds_without_a_server_change_no_batch(config, folder, server, tmp_path):
    expected, _ = local_stream(config, folder, 80)
    with build_train_loader(config("lab:s3://data", "DATALOADER.SAMPLE_TIMEOUT", "4")) as loader:
        stream = take(loader, 6)
        server.kill()
        killed = time.monotonic()
        (restart := threading.Timer(5, server.start)).start()
        try:
            stream += take(loader, 74)
            assert time.monotonic() - killed > 5, "the batches were all fetched before the outage"
        finally:
            restart.join()
    assert stream == expected
    assert not (tmp_path / "bad_samples.jsonl").exists()


def test_videos_play(config):
    table = {"NAME": "TableCaptions", "ANNOTATIONS": "videos.csv"}
    sets = {
        "file": {**table, "IMAGE_ROOT": "videos"},
        "zip": {**table, "IMAGE_ROOT": "videos.zip@"},
        "tar": {**table, "IMAGE_ROOT": "videos.tar@"},
        "shard": {"NAME": "WebDataset", "FILES": "videos.tar"},
        "tsv": {"NAME": "TsvDataset", "YAML": "videos.yaml"},
    }
    cfg = config("lab:s3://data", "DATALOADER.NUM_WORKERS", "0")
    cfg.merge_from_other_cfg({"TASKS": {"clips": {"TEST": sets, "TRANSFORMS": []}}})
    for name in sets:
        (batch,) = build_test_loader(cfg, "clips", name)
        assert numbers_in(batch["images"][0]) == [0, 1, 2, 3], name


def test_files_and_folders(config, folder):
    config(folder)
    assert storage.list_files("lab:s3://data", recursive=True) == storage.list_files(
        str(folder), recursive=True
    )
    assert storage.expand("lab:s3://data/s*/?.tar") == [f"lab:s3://data/shards/{i}.tar" for i in (0, 1)]
    assert storage.read_bytes("s3://data/images.zip@/0.jpg", 2, 5) == jpeg(0)[2:7]
    assert storage.read_bytes("s3://data/t.yaml", 1000, 5) == b""
    for missing in ("s3://data/none.jpg", "s3://nothing/none.jpg", "s3://data/all.zip@/none.jpg"):
        assert not storage.exists(missing)
        with pytest.raises(DataError, match=r"none\.jpg"):
            storage.read_bytes(missing)


@pytest.mark.parametrize("option", ["KEY", "SECRET"])
def test_refused_credentials_are_no_bad_sample_and_are_not_shown(config, folder, option):
    config(folder)
    image = ParquetDataset("lab:s3://data/t.parquet")[0].image
    wrong = "hunter" + "2"
    config(folder, f"STORAGE.PROFILES.lab.{option}", wrong)
    for call in (storage.read_bytes, storage.exists, storage.is_folder, lambda _: image.read()):
        with pytest.raises(ResourceError, match="access was refused") as caught:
            call("lab:s3://data/c.json")
        assert wrong not in "".join(traceback.format_exception(caught.value))

"""Versions, errors and proxies, through each store's real library."""

import dataclasses
import os
import re
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.io.containers import b64, write_tar, write_tsv
from tests.io.storage.mock_stores import Stores, blob_id
from uniloader import ConfigError, DataError, get_cfg
from uniloader.datasets.shards.parquet import ParquetDataset
from uniloader.datasets.shards.webdataset import WebDataset
from uniloader.datasets.tsv.lavender import TsvDataset
from uniloader.io import storage
from uniloader.io.index import builders
from uniloader.io.storage import clients
from uniloader.io.storage.settings import StorageSettings, storage_settings
from uniloader.io.storage.stamps import ChangedFileError
from uniloader.utils.errors import ResourceError

LIBRARIES = {"web": "aiohttp", "s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub"}


@pytest.fixture(params=LIBRARIES)
def store(request, tmp_path, monkeypatch):
    # Left alone, these libraries ask hosts of their own about the machine and the bucket.
    for name in ("GCSFS_NO_TELEMETRY", "NO_GCE_CHECK"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    pytest.importorskip(LIBRARIES[request.param], reason=f"needs {LIBRARIES[request.param]}")
    for name in ("a.txt", "a.tar"):
        (tmp_path / name).write_bytes(b"0123456789")
    with Stores(tmp_path) as server:
        if request.param == "hf":
            monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
            template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        server.kind, server.top = request.param, server.root(request.param)
        cfg = get_cfg()
        cfg.merge_from_other_cfg({"STORAGE": {"PROFILES": server.profiles(), "PATIENCE": 20}})
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with StorageSettings.from_config(cfg).in_use():
            yield server
        server.shutdown()


def only(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


@pytest.mark.parametrize("name", ["a.txt", "a.tar"])
def test_one_request_reads_a_range_and_tells_a_changed_file(store, name):
    url, file = f"{store.top}/{name}", store.folder / name
    # For a stamp gcsfs also begins a listing, whose answer would set off one more request. So it gets none.
    store.fail = lambda path: "stall" if path.endswith("/bucket/o") else None
    stamp = storage.stamp(url)
    store.requests.clear()
    assert storage.read_bytes(url, 2, 3, stamp) == b"234"
    store.fail = lambda path: None
    # The Hub redirects to its large files, and a listing that gcsfs began for the stamp may still arrive.
    assert sum("/cdn/" not in request and "prefix=" not in request for request in store.requests) == 1
    assert storage.read_bytes(url, 20, 3, stamp) == b""
    for change in (lambda: file.write_bytes(b"9876543210"), lambda: file.write_bytes(b"0"), file.unlink):
        change()
        with pytest.raises(ChangedFileError, match=name):
            storage.read_bytes(url, 2, 3, stamp)


def test_the_next_loader_sees_a_new_version(store):
    before = storage.stamp(url := f"{store.top}/a.txt")
    (store.folder / "a.txt").write_bytes(b"9876543210")
    with dataclasses.replace(storage_settings()).in_use():
        after = storage.stamp(url)
        assert storage.read_bytes(url, 2, 3, after) == b"765"
    assert before.version != after.version
    assert store.kind != "hf" or after.version == blob_id(b"9876543210")


@pytest.mark.parametrize("span", [(), (2, 3)])
@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_or_a_missing_file_is_not_waited_for(store, status, span):
    store.fail = lambda path: status
    kind, words = (DataError, "no such file") if status == 404 else (ResourceError, "access was refused")
    with pytest.raises(kind, match=words):
        storage.read_bytes(f"{store.top}/a.txt", *span)


@pytest.mark.parametrize("failure", [503, 429, "drop"])
def test_an_outage_is_waited_out(store, failure, monkeypatch):
    if store.kind == "gs":  # it would first try again by itself, for half a minute
        monkeypatch.setattr("gcsfs.retry.is_retriable", lambda error: False)
    stamp, failures = storage.stamp(url := f"{store.top}/a.txt"), [failure] * 2
    store.fail = lambda path: failures and failures.pop()
    assert storage.read_bytes(url, 2, 3, stamp) == b"234"
    assert not failures


@only("hf")
def test_a_time_out_is_an_outage_and_offline_mode_is_not(store, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.1)
    failures = ["stall"]
    store.fail = lambda path: failures and failures.pop()
    assert storage.read_bytes(f"{store.top}/a.txt") == b"0123456789"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE"):
        storage.read_bytes(f"{store.top}/a.txt", 2, 3)


@only("web", "s3", "gs")
def test_the_proxy_variables_are_heeded(store, monkeypatch):
    url = f"{store.top}/a.txt"
    for variable, through_proxy in (("other", False), ("http_proxy", True), ("no_proxy", False)):
        monkeypatch.setenv(variable, "127.0.0.1" if variable == "no_proxy" else store.url)
        assert storage.read_bytes(url, 2, 3) == b"234"
        assert store.requests[-1].startswith("GET http://") == through_proxy


@only("web")
def test_a_proxy_that_refuses_https_is_named_without_its_password(store, monkeypatch):
    monkeypatch.setenv("https_proxy", store.url.replace("://", "://ann:hunter2@"))
    with pytest.raises(ResourceError, match="407") as caught:
        storage.read_bytes(f"{store.top.replace('http', 'https')}/a.txt")
    assert store.requests == [f"CONNECT 127.0.0.1:{store.server_port}"]
    assert "hunter2" not in str(caught.value)


def write_shards(folder, count):
    for number in range(count):
        write_tar(folder / f"s{number:02d}.tar", {f"{number}.jpg": b"%d" % number})


@only("s3", "gs", "hf")
@pytest.mark.parametrize("files", ["s{00..11}.tar", "s*.tar", [f"s{n:02d}.tar" for n in range(12)]], ids=str)
def test_a_warm_start_asks_for_no_single_shard(store, files):
    def build():
        store.requests.clear()
        with dataclasses.replace(storage_settings()).in_use():
            return WebDataset(
                [f"{store.top}/{name}" for name in ([files] if isinstance(files, str) else files)]
            )

    def shards_asked_for():
        return set(re.findall(r"/(s\d\d)\.tar", " ".join(store.requests)))

    write_shards(store.folder, 12)
    build()
    dataset = build()
    assert shards_asked_for() <= (set() if store.kind == "s3" else {"s00"})
    assert len(store.requests) < 8
    assert dataset[5].image.read() == b"5"
    write_tar(store.folder / "s07.tar", {"7.jpg": b"new"})
    dataset = build()
    assert shards_asked_for() - {"s00"} == {"s07"}
    assert dataset[7].image.read() == b"new"


@only("web")
def test_a_web_server_is_asked_once_for_each_shard_and_credentials_are_not_kept(store, private_cache):
    write_shards(store.folder, 4)
    for password in ("hunter2", "hunter3"):
        store.requests.clear()
        WebDataset(f"{store.top.replace('://', f'://ann:{password}@')}/s{{00..03}}.tar?sig=hunter4")
    assert [request.split()[0] for request in store.requests] == ["HEAD"] * 4
    for path in filter(Path.is_file, private_cache.rglob("*")):
        assert b"hunter" not in os.fsencode(path) + path.read_bytes()


@only("s3")
@pytest.mark.parametrize("listing", ["is refused", "is long", "has pages"])
def test_stamps_are_the_same_however_they_are_come_by(store, listing):
    write_shards(store.folder, 40)
    urls = [f"{store.top}/s{number}.tar" for number in ("00", "20", "21", "39")]
    expected = {url: storage.stamp(url) for url in urls}
    store.page_size = 2 if listing == "is long" else 15
    store.fail = lambda path: 403 if listing == "is refused" and path == "/bucket" else None
    store.requests.clear()
    assert storage.stamps(urls) == expected
    assert len(store.requests) == {"is refused": 5, "is long": 7, "has pages": 3}[listing]
    with pytest.raises(DataError, match="no file matches s3://bucket/s40.tar"):
        store.fail = lambda path: None
        storage.expand(f"{store.top}/s{{37..40}}.tar")


@only("s3")
def test_a_warm_start_of_listed_tsvs_asks_for_none_of_them(store):
    for number in range(6):
        write_tsv(store.folder / f"{number}.tsv", [[str(number), b64(number)]], index=bool(number % 2))
    (store.folder / "img.list").write_text("\n".join(f"{number}.tsv" for number in range(6)))
    (store.folder / "t.yaml").write_text("{composite: true, img: img.list}")
    for _ in range(2):
        store.requests.clear()
        assert len(TsvDataset(f"{store.top}/t.yaml")) == 6
    assert not re.search(r"/\d\.", " ".join(store.requests))


@only("s3")
def test_a_warm_start_of_tables_asks_neither_for_them_nor_for_their_tars(store):
    for number in range(4):
        pq.write_table(pa.table({"key": ["a"], "caption": ["a dog"]}), store.folder / f"{number}.parquet")
    for _ in range(2):
        store.requests.clear()
        assert len(ParquetDataset(f"{store.top}/{{0..3}}.parquet")) == 4
    assert not re.search(r"/\d\.", " ".join(store.requests))


@only("s3")
def test_forked_processes_index_a_store_that_the_parent_has_used(store, monkeypatch):
    monkeypatch.setattr(builders, "_BYTES_TO_FORK", 0)
    write_shards(store.folder, 6)
    with builders.BuilderOptions(processes=2).in_use():
        dataset = WebDataset(f"{store.top}/s*.tar")
    assert [dataset[i].image.read() for i in range(6)] == [b"%d" % i for i in range(6)]


def test_a_store_of_another_kind_is_asked_after_each_read():
    def write(content):
        clients.request("memory://changing", lambda client, path: client.pipe_file(path, content))

    write(b"0123456789")
    stamp = storage.stamp("memory://changing")
    assert storage.read_bytes("memory://changing", 2, 3, stamp) == b"234"
    write(b"9876543210")
    with pytest.raises(ChangedFileError, match="changing"):
        storage.read_bytes("memory://changing", 2, 3, stamp)

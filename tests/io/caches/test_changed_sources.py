"""A source that changes, with its name and size kept, gives its new image."""

import base64
import http.server
import itertools
import os
import threading
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.io.caches.streams import CACHES, config, from_source, image_bytes, images, write_images
from tests.io.containers import write_tar, write_tsv, write_zip
from tests.io.s3_server import KEY, SECRET, S3Server, find_weed
from uniloader import build_train_loader
from uniloader.io.images.media import ByteRange
from uniloader.io.storage import remote

COUNT = 4


class Reference:
    def __init__(self, location, content):
        self.location, self.read = location, lambda: content


def write(form, folder, first_seed):
    """The same names and sizes for any seed."""
    contents = {f"{n}.bmp": image_bytes(first_seed + n, (40, 52), "BMP") for n in range(COUNT)}
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    if form == "file":
        return [str(folder / name) for name in contents]
    if form in ("zip", "tar"):
        archive = (write_zip if form == "zip" else write_tar)(folder / f"all.{form}", contents)
        return [f"{archive}@/{name}" for name in contents]
    if form == "shard":
        return {"NAME": "WebDataset", "FILES": write_tar(folder / "0.tar", contents)}
    if form == "tsv":
        cells = [base64.b64encode(content).decode() for content in contents.values()]
        tsv, length = write_tsv(folder / "all.tsv", [[cell] for cell in cells]), len(cells[0])
        return [ByteRange(f"{tsv}#{n}", tsv, n * (length + 1), length, True) for n in range(COUNT)]
    if form in ("parquet", "parquet with paths"):
        column = list(contents.values())
        if form != "parquet":  # some rows have bytes, and others only name a file
            column = [{"bytes": c if n % 2 else None, "path": f"{n}.bmp"} for n, c in enumerate(column)]
        table = pa.table({"image": column, "text": ["a"] * COUNT})
        if form == "parquet" or not (folder / "0.parquet").exists():
            pq.write_table(table, folder / "0.parquet", compression="none")
        return {"NAME": "ParquetDataset", "FILES": str(folder / "0.parquet")}
    return [content if form == "bytes" else Reference(name, content) for name, content in contents.items()]


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(
    "form", ["file", "zip", "tar", "shard", "tsv", "parquet", "parquet with paths", "bytes", "reference"]
)
def test_a_changed_local_source(tmp_path, form, cache):
    (folder := tmp_path / "data").mkdir()
    old = images(config(tmp_path, write(form, folder, 0), cache))
    times = {path: (path.stat().st_atime_ns, path.stat().st_mtime_ns) for path in folder.iterdir()}
    data = write(form, folder, 100)
    for path, kept in times.items():  # as `cp -p` and `rsync -t` leave them
        if path.stat().st_mtime_ns != kept[1]:
            os.utime(path, ns=kept)
    new = images(config(tmp_path, data, cache))
    assert not torch.equal(new, old)
    assert torch.equal(new, from_source(tmp_path, data, cache))


@pytest.mark.parametrize("cache", CACHES)
def test_a_local_file_that_changes_during_the_run(tmp_path, cache):
    files = write_images(tmp_path / "data", COUNT, kind="BMP")
    with build_train_loader(config(tmp_path, files, cache)) as loader:
        old = next(loader)[1]["images"]
        write_images(tmp_path / "data", COUNT, 100, "BMP")
        loader.seek(0)
        new = next(loader)[1]["images"]
    assert not torch.equal(new, old)
    assert torch.equal(new, from_source(tmp_path, files, cache, 1))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = (self.server.folder / self.path[1:]).read_bytes()
        self.server.requests.append(self.command)
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        if self.server.tells_versions:
            self.send_header("ETag", f'"{zlib.crc32(content)}"')
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def web(tmp_path):
    pytest.importorskip("aiohttp")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests, server.tells_versions = tmp_path / "data", [], True
        server.urls = [f"http://127.0.0.1:{server.server_port}/{n}.jpg" for n in range(COUNT)]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("tells_versions", [True, False])
def test_a_changed_remote_file(tmp_path, web, cache, tells_versions):
    web.tells_versions = tells_versions
    for seed in (0, 100):
        files = write_images(web.folder, COUNT, seed, "BMP")
        assert torch.equal(images(config(tmp_path, web.urls, cache)), from_source(tmp_path, files, cache))


@pytest.mark.parametrize("cache", CACHES)
def test_a_remote_hit_costs_one_question_per_loader_and_no_download(tmp_path, web, cache):
    write_images(web.folder, COUNT)
    cold = images(config(tmp_path, web.urls, cache), 3)
    assert sorted(web.requests) == ["GET"] * COUNT + ["HEAD"] * COUNT
    web.requests.clear()
    assert torch.equal(images(config(tmp_path, web.urls, cache), 3), cold)
    assert web.requests == ["HEAD"] * COUNT


@pytest.mark.slow
@pytest.mark.skipif(not find_weed(), reason="needs SeaweedFS's `weed`; .ci/run installs it")
def test_changed_objects_and_containers_in_s3(tmp_path, monkeypatch):
    s3fs = pytest.importorskip("s3fs", reason="needs the s3 extra")
    for name in ("weed", "data"):
        (tmp_path / name).mkdir()
    server, folder = S3Server(tmp_path / "weed"), tmp_path / "data"

    def from_s3(data, cache):
        cfg = config(tmp_path, data, cache)
        profile = {"ENDPOINT_URL": server.endpoint, "KEY": KEY, "SECRET": SECRET}
        cfg.merge_from_other_cfg({"STORAGE": {"PROFILES": {"lab": profile}}})
        return images(cfg)

    def url(path):
        return path.replace(str(folder), "lab:s3://data")

    server.start()
    try:
        server.upload(folder, "data")
        client = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=server.endpoint)
        for seed, form in itertools.product((0, 100), ("file", "zip", "shard", "parquet")):
            data = write(form, folder, seed)
            for path in folder.iterdir():
                client.pipe_file(f"data/{path.name}", path.read_bytes())
            urls = list(map(url, data)) if isinstance(data, list) else {**data, "FILES": url(data["FILES"])}
            for cache in CACHES:
                expected = from_source(tmp_path, data, cache)
                assert torch.equal(from_s3(urls, cache), expected)
                with monkeypatch.context() as patch:
                    patch.delattr(remote, "read_bytes")
                    assert torch.equal(from_s3(urls, cache), expected)
    finally:
        server.kill()

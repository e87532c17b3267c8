"""Retries, concurrency and credentials, against a web server that misbehaves on request."""

import http.client
import http.server
import ssl
import threading
import traceback
from unittest.mock import Mock

import pytest

from tests.io.containers import contents, jpeg, write_tar
from uniloader import DATASETS, ConfigError, DataError, get_cfg
from uniloader.io import storage
from uniloader.io.images.media import read_ahead, read_media
from uniloader.io.storage import settings
from uniloader.io.storage.clients import request
from uniloader.utils.credentials import redact
from uniloader.utils.errors import ResourceError

pytest.importorskip("aiohttp")


class Handler(http.server.SimpleHTTPRequestHandler):
    """Like its base class, it ignores ranges."""

    def send_head(self):
        if status := self.server.before_answer():
            return self.send_error(status)
        return super().send_head()

    def log_message(self, *args):
        pass


def configure(monkeypatch, *overrides):
    cfg = get_cfg()
    cfg.merge_from_list(overrides)
    settings.StorageSettings.from_config(cfg).make_default()
    return cfg


@pytest.fixture
def web(tmp_path, monkeypatch):
    configure(monkeypatch, "STORAGE.PATIENCE", "20")
    (tmp_path / "a").write_bytes(b"0123456789")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *a: Handler(*a, directory=tmp_path)
    ) as server:
        server.before_answer = lambda: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_server_without_ranges(web):
    url = f"{web.url}/a"
    assert [storage.read_bytes(url, *span) for span in [(), (2, 3), (7, 10), (7, 50), (8,)]] == [
        b"0123456789",
        b"234",
        b"789",
        b"789",
        b"89",
    ]
    assert (storage.is_folder(web.url), storage.is_folder(url), storage.exists(url + "b")) == (
        True,
        False,
        False,
    )
    with pytest.raises(DataError, match="/ab: the store has no such file"):
        storage.read_bytes(url + "b")


def test_errors_pass_and_a_store_may_deny_files_as_it_returns(web):
    statuses = [503, 429, 404]
    web.before_answer = lambda: statuses and statuses.pop(0)
    assert storage.read_bytes(f"{web.url}/a") == b"0123456789"


@pytest.mark.parametrize("call", [storage.read_bytes, storage.exists, storage.stamp, storage.open_binary])
@pytest.mark.parametrize(
    ("status", "advice"), [(503, "STORAGE.PATIENCE"), (403, "refused"), (401, "refused")]
)
def test_outages_and_refusals_are_no_bad_samples_and_leak_nothing(
    web, monkeypatch, caplog, call, status, advice
):
    configure(monkeypatch, "STORAGE.PATIENCE", "0.05")
    monkeypatch.setattr("uniloader.io.storage.clients._last_warning", -1e9)
    web.before_answer = lambda: status
    url = web.url.replace("://", "://ann:hunter2@") + "/a?X-Amz-Signature=hunter2"
    with pytest.raises(ResourceError, match=advice) as caught:
        call(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert caught.value.__context__ is None


def test_errors_without_a_status_are_told_apart_by_their_type(monkeypatch):
    aiohttp, boto = pytest.importorskip("aiohttp"), pytest.importorskip("botocore.exceptions")
    configure(monkeypatch, "STORAGE.PATIENCE", "0")

    class ThirdPartyError(aiohttp.ServerDisconnectedError):
        pass

    class TokenBucketEmptyError(ConnectionError):
        pass

    outages = [ThirdPartyError(), TokenBucketEmptyError(), http.client.IncompleteRead(b"")]
    refusals = [boto.NoCredentialsError(), ssl.SSLCertVerificationError(), RuntimeError()]
    for errors, kind, advice in [
        ([*outages, boto.EndpointConnectionError(endpoint_url="x")], ResourceError, "STORAGE.PATIENCE"),
        (refusals, ResourceError, "access was refused"),
        ([boto.ProfileNotFound(profile="x"), ValueError()], ConfigError, "Check the URL"),
    ]:
        for error in errors:
            with pytest.raises(kind, match=advice):
                request("memory://a", Mock(side_effect=error))


def test_a_slow_answer_is_not_taken_for_a_hang(web, monkeypatch):
    monkeypatch.setattr("uniloader.io.storage.concurrency.still_alive", (alive := threading.Event()).set)

    def answer_after_a_sign_of_life():
        alive.clear()
        return None if alive.wait(10) else 403

    web.before_answer = answer_after_a_sign_of_life
    assert storage.read_bytes(f"{web.url}/a") == b"0123456789"


def test_a_batch_is_fetched_side_by_side_and_once(web, tmp_path):
    write_tar(tmp_path / "0.tar", {"x.jpg": b"x", "y.jpg": b"y"})
    dataset = DATASETS.get("WebDataset")(f"{web.url}/0.tar")
    together = threading.Barrier(4, timeout=10)  # no request is answered until four are open
    web.before_answer = lambda: together.wait() and None
    media = [f"{web.url}/a", dataset[0].image, dataset[1].image, f"{web.url}/none"]
    with read_ahead([media[0], media[1:3], media[3], None, b"bytes", media[0]]):
        assert [read_media(item) for item in media[:3]] == [b"0123456789", b"x", b"y"]
        with pytest.raises(DataError, match="none"):
            read_media(media[3])


def test_records_and_indexes_hold_no_credentials(web, tmp_path, private_cache):
    write_tar(tmp_path / "0.tar", {"x.jpg": jpeg(0)})
    root = web.url.replace("://", "://ann:hunter2@")
    dataset = DATASETS.get("WebDataset")(f"{root}/0.tar?sig=hunter2")
    assert contents(dataset) == [("x", [], jpeg(0))]
    assert "hunter2" not in repr(dataset[0]) + dataset.fingerprint()
    assert not any(b"hunter2" in file.read_bytes() for file in private_cache.rglob("*.arrow"))
    with pytest.raises(DataError, match="broken JSON|expected|not readable") as caught:
        DATASETS.get("CocoCaptions")(f"{root}/a")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see p:ftp://ann:p@ss@host/a@b: gone", "see p:ftp://host/a@b: gone"),
        (
            "https://h/a?id=5&X-Amz-Credential=A%2F&sig=x.y, row 3",
            "https://h/a?id=5&X-Amz-Credential=***&sig=***, row 3",
        ),
        ("s3://b/x.zip@/shard-????.tar", "s3://b/x.zip@/shard-????.tar"),
        ("abfs://box@account/x", "abfs://box@account/x"),
    ],
)
def test_redact(text, shown):
    assert redact(text) == shown


def test_a_config_shows_no_credentials_and_keeps_them(monkeypatch, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "DATA_ROOT: https://ann:hunter2@host/data\nDATASETS: {d: {NAME: ParquetDataset, KEY_COLUMN: id}}\n"
        "STORAGE: {PROFILES: {monkeys: {KEY: hunter2, SECRET: '${S}', ENDPOINT_URL: 'http://e',\n"
        "  CLIENT_KWARGS: {aws_secret_access_key: hunter2, headers: {X-Mine: hunter2}}}}}"
    )
    cfg = get_cfg()
    cfg.merge_from_file(tmp_path / "c.yaml")
    for node in (cfg, cfg.clone(), cfg.STORAGE, cfg.STORAGE.PROFILES.monkeys):
        assert "hunter2" not in f"{node} {node!r} {node.dump()}"
    assert all(kept in cfg.dump() for kept in ("${S}", "http://e", "KEY_COLUMN: id", "https://host/data"))
    assert cfg.clone().STORAGE.PROFILES.monkeys.KEY == "hunter2"


def test_mistakes_in_settings_are_named(monkeypatch):
    configure(monkeypatch, "STORAGE.PROFILES.lab.SECRET", "${NOT_EXPORTED}")
    for url, message in [("lob:s3://b/k", "mean lab"), ("lab:s3://b/k", "NOT_EXPORTED"), ("zz://b", "zz")]:
        with pytest.raises(ConfigError, match=message):
            storage.read_bytes(url)
    with pytest.raises(ConfigError, match="CONCURRENCY"):
        configure(monkeypatch, "STORAGE.CONCURRENCY", "0")

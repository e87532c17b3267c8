from pathlib import Path

import pytest

from uniloader.utils import paths


@pytest.mark.parametrize(
    ("root", "name", "joined"),
    [
        ("/data/", "./a.jpg", "/data/a.jpg"),
        ("/", "a.jpg", "/a.jpg"),
        ("/data", "../.a.jpg", "/data/../.a.jpg"),
        ("/data", "/other/a.jpg", "/other/a.jpg"),
        ("", "a.jpg", "a.jpg"),
        ("s3://bucket/", "a//b.jpg", "s3://bucket/a//b.jpg"),
        ("/data", "s3://bucket/a.jpg", "s3://bucket/a.jpg"),
        ("/data", "profile:s3://bucket/a.jpg", "profile:s3://bucket/a.jpg"),
        ("/data", "saved/s3://a.jpg", "/data/saved/s3://a.jpg"),
    ],
)
def test_join(root, name, joined):
    assert paths.join(root, name) == joined


def test_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    assert paths.absolute(Path("a/../b")) == str(tmp_path / "b")
    assert paths.absolute("~/a") == "/home/someone/a"
    assert paths.absolute("s3://bucket//a") == "s3://bucket//a"

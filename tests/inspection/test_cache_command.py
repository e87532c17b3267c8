import os

import pytest
import torch

from tests.io.caches.streams import CACHES, config, from_source, images, write_images
from tests.io.video.painted import write_video
from uniloader import Record
from uniloader.cli import main
from uniloader.io import storage


def command(tmp_path, cfg):
    (tmp_path / "config.yaml").write_text(cfg.dump())
    return ["cache", "--config-file", str(tmp_path / "config.yaml")]


@pytest.mark.parametrize("cache", CACHES)
def test_after_filling_a_run_reads_no_file(tmp_path, cache, capsys, monkeypatch):
    files = write_images(tmp_path / "data", 70)
    cfg = config(tmp_path, files, cache)
    assert main([*command(tmp_path, cfg), "DATALOADER.NUM_WORKERS", "2"]) == 0
    output = capsys.readouterr().out
    assert "t/train: went through 70 of 70 records." in output
    assert ("t/val" in output) == (cache == "OriginalCache")
    assert output.splitlines()[-1].split()[0] == "70"
    expected = from_source(tmp_path, files, cache, 17)
    monkeypatch.delattr(storage, "read_bytes")
    assert torch.equal(images(cfg, 17), expected)
    assert not (tmp_path / "output").exists()


def test_filling_takes_every_frame_of_a_clip(tmp_path, capsys):
    write_video(tmp_path / "clip.mp4", 40)
    cfg = config(tmp_path, [Record(key="a", video=str(tmp_path / "clip.mp4"))], "ResizedCache")
    assert main(command(tmp_path, cfg)) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[0] == "40"


def test_filling_tells_of_bad_files_and_stops_at_the_limit(tmp_path, capsys):
    files = write_images(tmp_path / "data", 70)
    os.remove(files[3])
    assert main(command(tmp_path, config(tmp_path, files, {"NAME": "DecodedCache", "MAX_GB": 1e-4}))) == 0
    output = capsys.readouterr().out
    assert "64 of 70 records. 1 cannot be read. First, sample 3" in output
    assert "does not hold them all: it has reached its MAX_GB" in output


def test_clearing_takes_a_configs_caches_or_all_and_nothing_else(tmp_path, capsys, private_cache):
    files = write_images(tmp_path / "data")
    for cache in CACHES:
        images(cfg := config(tmp_path, files, cache))
    (private_cache / "media" / "mine").mkdir()
    (private_cache / "media" / "mine" / "entries").touch()
    assert main([*command(tmp_path, cfg), "clear"]) == 0
    assert "Cleared 1 cache" in capsys.readouterr().out
    assert main(["cache", "list"]) == 0
    listed = capsys.readouterr().out
    assert [cache in listed for cache in CACHES] == [True, True, False]
    assert "ResizeShortestEdge [32], bicubic, quality 95" in listed
    assert main(["cache", "clear", "CACHE_DIR", str(private_cache)]) == 0
    assert [path.name for path in private_cache.glob("media/*/*")] == ["entries"]
    assert main(["cache"]) == 0
    assert "There are no media caches." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "no task has a CACHE"), (["claer"], "Did you mean clear"), (["--task", "tt"], "Did you mean t?")],
)
def test_mistakes(tmp_path, capsys, arguments, message):
    assert main([*command(tmp_path, config(tmp_path, write_images(tmp_path / "data"))), *arguments]) == 2
    assert message in capsys.readouterr().err

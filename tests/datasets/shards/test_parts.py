"""What depends on several shards comes out as if one pass had read them all."""

import json
import os
import pickle
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.io.containers import b64, jpeg, write_tar, write_tsv
from uniloader import get_cfg
from uniloader.cli import main
from uniloader.datasets.shards.parquet import ParquetDataset
from uniloader.datasets.shards.webdataset import WebDataset
from uniloader.datasets.tsv.lavender import TsvDataset
from uniloader.datasets.tsv.video_text import TsvVideoText
from uniloader.io.index import builders
from uniloader.io.index.scans import ShardScans
from uniloader.loader.run_setup import RunSetup
from uniloader.utils import notes
from uniloader.utils.errors import DataError


@pytest.fixture
def scanned(tmp_path_factory, monkeypatch):
    """Gives the (name, process) of each shard that has been scanned since its last call."""
    (log := tmp_path_factory.mktemp("log") / "log").touch()
    original = ShardScans._scanned

    def logged(self, shard):
        with log.open("a") as file:
            file.write(f"{os.path.basename(self._files[shard])} {os.getpid()}\n")
        return original(self, shard)

    def take():
        lines = log.read_text().splitlines()
        log.write_text("")
        return dict(map(str.split, lines))

    monkeypatch.setattr(ShardScans, "_scanned", logged)
    return take


def sample(key, suffix="jpg", **about):
    return [(f"{key}.{suffix}", jpeg(0)), (f"{key}.json", json.dumps(about).encode())]


def write_shard(folder, kind, number):
    path, key = folder / f"{number}.{kind}", f"k{number}"
    if kind == "tar":
        write_tar(path, sample(key, caption="a dog"))
    elif kind == "parquet":
        pq.write_table(pa.table({"key": [key], "caption": [f"dog {key}"], "jpg": [jpeg(number)]}), path)
    else:
        write_tsv(path, [[key, b64(number)]])
        (folder / "img.list").write_text("\n".join(sorted(file.name for file in folder.glob("*.tsv"))))
        (folder / "t.yaml").write_text("{composite: true, img: img.list}")


FORMATS = {
    "tar": ("tar", lambda folder: WebDataset(str(folder))),
    "parquet": ("parquet", lambda folder: ParquetDataset(str(folder))),
    "frames": ("tsv", lambda folder: TsvVideoText(str(folder))),
    "composite": ("tsv", lambda folder: TsvDataset(str(folder / "t.yaml"))),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_new_first_shard_costs_only_itself(tmp_path, private_cache, scanned, name):
    kind, build = FORMATS[name]
    for number in (1, 2, 3):
        write_shard(tmp_path, kind, number)
    build(tmp_path)
    scanned()
    write_shard(tmp_path, kind, 0)
    dataset = build(tmp_path)
    assert list(scanned()) == [f"0.{kind}"]
    grown = dataset.fingerprint(), [dataset[i].source for i in range(4)]
    shutil.rmtree(private_cache)
    cold = build(tmp_path)
    assert grown == (cold.fingerprint(), [cold[i].source for i in range(4)])


@pytest.mark.parametrize("name", FORMATS)
def test_nothing_in_the_cache_is_unpickled(tmp_path, monkeypatch, name):
    """Whoever else can write to a shared cache could have code run."""
    kind, build = FORMATS[name]
    monkeypatch.setattr(pickle, "loads", None)
    for number in range(3):
        write_shard(tmp_path, kind, number)
        assert len(build(tmp_path)) == len(build(tmp_path)) == number + 1


def test_a_line_index_that_has_gone_stale_is_found(tmp_path):
    for number in range(2):
        write_shard(tmp_path, "tsv", number)
    TsvDataset(str(tmp_path / "t.yaml"))
    (tmp_path / "1.lineidx").write_text("17\n")
    with pytest.raises(DataError, match="1.lineidx: this line index is stale"):
        TsvDataset(str(tmp_path / "t.yaml"))


def test_a_table_finds_a_tar_that_arrives_after_it(tmp_path, scanned):
    for number in range(2):
        pq.write_table(pa.table({"key": ["a"], "caption": ["a dog"]}), tmp_path / f"{number}.parquet")
    write_tar(tmp_path / "0.tar", sample("a"))
    assert ParquetDataset(str(tmp_path))[1].image is None
    scanned()
    write_tar(tmp_path / "1.tar", sample("a"))
    assert ParquetDataset(str(tmp_path))[1].image == f"{tmp_path}/1.tar@/a.jpg"
    assert list(scanned()) == ["1.parquet"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_spawned_processes_can_scan_each_format(tmp_path, monkeypatch, scanned, name):
    monkeypatch.setattr(builders, "_BYTES_TO_SPAWN", 0)
    kind, build = FORMATS[name]
    for number in range(3):
        write_shard(tmp_path, kind, number)
    with builders.BuilderOptions(2, "spawn").in_use():
        assert len(build(tmp_path)) == 3
    assert not scanned()  # it sees only this process


def test_a_wrong_split_is_refused_before_any_shard_is_scanned(tmp_path, scanned):
    for number in range(2):
        write_shard(tmp_path, "tsv", number)
    (tmp_path / "txt.json").write_text('{"val": []}')
    with pytest.raises(DataError, match="there is no split train"):
        TsvVideoText(str(tmp_path), str(tmp_path / "txt.json"))
    assert not scanned()


def test_a_first_parquet_file_of_another_form_changes_how_the_others_are_read(tmp_path):
    for name, cell in (("0", b"no picture"), ("1", jpeg(0)), ("2", jpeg(0))):
        pq.write_table(pa.table({"caption": ["a dog"], "blob": [cell]}), tmp_path / f"{name}.parquet")
    assert ParquetDataset(f"{tmp_path}/{{1..2}}.parquet")[1].image is not None
    assert ParquetDataset(f"{tmp_path}/{{0..2}}.parquet")[2].image is None


def test_the_first_clip_of_all_shards_settles_whether_there_are_bounds(tmp_path):
    places, times = {"start": "Paris", "end": "Rome"}, {"start": "00:01", "end": "00:05"}
    for name, bounds in (("0", places), ("1", times), ("2", times)):
        write_tar(tmp_path / f"{name}.tar", sample(name, "mp4", caption="a trip", **bounds))
    for _ in range(2):  # each order finds the parts that the other has left
        assert WebDataset(f"{tmp_path}/{{0..2}}.tar")[2].end is None
        assert WebDataset(f"{tmp_path}/{{1..2}}.tar")[1].end == 5


def test_the_notes_are_those_of_one_shard_with_all_the_samples(tmp_path):
    shards = [
        [*sample("a", caption="a dog"), *sample("b", caption="a cat", width=3)],
        [*sample("c", caption="a cow"), *sample("d")],
        [*sample("e", caption="a hen")],
    ]
    for number, members in enumerate(shards):
        write_tar(tmp_path / f"{number}.tar", members)
    write_tar(tmp_path / "all.tar", [member for members in shards for member in members])
    with notes.collected() as apart:
        WebDataset(f"{tmp_path}/{{0..2}}.tar")
    with notes.collected() as together:
        WebDataset(f"{tmp_path}/all.tar")
    assert apart == together
    assert "json.width" in apart[0].text and "1 of 5 samples have no caption" in apart[-1].text


def test_skipped_rows_are_counted_over_all_shards(tmp_path):
    for number in range(3):
        write_tar(tmp_path / f"{number}.tar", [*sample("a", caption="a dog"), ("b.txt", b"no picture")])
    assert len(WebDataset(str(tmp_path), skip_bad_rows=3)) == 3
    with pytest.raises(DataError, match="3 of 6 rows cannot be read.*0.tar@/b.*1.tar@/b.*2.tar@/b"):
        WebDataset(str(tmp_path), skip_bad_rows=2)


def test_a_run_indexes_with_its_workers_and_the_command_with_all_cores(
    tmp_path, private_cache, monkeypatch, scanned
):
    monkeypatch.setattr(builders, "_BYTES_TO_FORK", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1, 2}, raising=False)
    for number in range(6):
        write_shard(tmp_path, "tar", number)
    task = {"TYPE": "Caption", "WEIGHT": 0, "TEST": {"val": {"NAME": "WebDataset", "FILES": str(tmp_path)}}}
    trained = {"TYPE": "Classification", "TRAIN": {"NAME": "WebDataset", "FILES": str(tmp_path / "0.tar")}}
    (file := tmp_path / "c.yaml").write_text(json.dumps({"TASKS": {"t": task, "u": trained}}))
    (cfg := get_cfg()).merge_from_file(file)
    command = ["index", "--config-file", str(file), "--task", "t"]
    for build, processes in (
        (lambda: RunSetup(cfg).task("t", "val").dataset, 2),
        (lambda: main(command), 3),
        (lambda: main([*command, "DATALOADER.NUM_WORKERS", "0"]), 0),
    ):
        build()
        assert len(found := scanned()) == 6
        assert len(set(found.values()) - {str(os.getpid())}) == processes
        shutil.rmtree(private_cache)


def test_the_command_says_how_many_shards_it_was_spared(tmp_path, capsys):
    task = {"TYPE": "Caption", "TEST": {"val": {"NAME": "WebDataset", "FILES": str(tmp_path)}}}
    (file := tmp_path / "c.yaml").write_text(json.dumps({"TASKS": {"t": task}}))
    said = []
    for new in ([0, 1, 2], [], [3]):
        for number in new:
            write_shard(tmp_path, "tar", number)
        assert main(["index", "--config-file", str(file)]) == 0
        said.append([line for line in capsys.readouterr().err.splitlines() if "the cache has" in line])
    assert said == [[], [], [f"Indexing {tmp_path}: the cache has 3 of 4 shards already."]]

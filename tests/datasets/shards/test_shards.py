import contextlib
import os
import pickle
import resource
import tarfile
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.io.containers import b64, contents, jpeg, media_bytes, mutations, write_tar, write_tsv
from uniloader import ConfigError, DataError, Record
from uniloader.datasets.shards.arrow_chunks import ArrowChunks
from uniloader.datasets.shards.parquet import ParquetDataset
from uniloader.datasets.shards.webdataset import WebDataset
from uniloader.datasets.tsv.lavender import TsvDataset
from uniloader.io import storage
from uniloader.io.storage import index_cache
from uniloader.io.storage.ranged_file import open_ranged
from uniloader.utils.errors import ResourceError

TEXTS = ["un café", 'a "dog"', "three", "four", "five"]
EXPECTED = [(f"k{i}", [text], jpeg(i)) for i, text in enumerate(TEXTS)]
RECORDS = [Record(key=key, captions=captions, image=data) for key, captions, data in EXPECTED]


def members(records):
    pairs = (((f"{r.key}.jpg", r.image), (f"{r.key}.txt", r.captions[0].encode())) for r in records)
    return [member for pair in pairs for member in pair]


def parquet(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=2)
    return str(path)


def test_every_container_gives_the_same_records_and_leaves_the_folder_alone(tmp_path):
    write_tar(tmp_path / "00.tar", members(RECORDS[:3]))
    write_tar(tmp_path / "01.tar", members(RECORDS[3:]))
    parquet(
        tmp_path / "a.parquet", key=[r.key for r in RECORDS], caption=TEXTS, jpg=[r.image for r in RECORDS]
    )
    ArrowChunks.write(RECORDS, tmp_path, chunk_size=4)
    files = sorted(tmp_path.iterdir())
    tmp_path.chmod(0o555)
    for dataset, sizes in [
        (WebDataset(f"{tmp_path}/{{00..01}}.tar"), [3, 2]),
        (ParquetDataset(f"{tmp_path}/*.parquet"), [2, 2, 1]),
        (ArrowChunks(str(tmp_path)), [4, 1]),
    ]:
        assert contents(dataset) == contents(pickle.loads(pickle.dumps(dataset))) == EXPECTED
        assert dataset.shard_sizes() == sizes
    tmp_path.chmod(0o755)
    assert sorted(tmp_path.iterdir()) == files


def test_webdataset_members(tmp_path):
    shard = {
        "__meta__/a.txt": b"",
        "README": b"",
        "d.1/x.seg.PNG": b"mask",
        "d.1/x.JPG": b"photo",
        "d.1/x.json": b'{"caption": "from json", "alt": ["p", "q"]}',
        "v.jpg": b"thumbnail",
        "v.mp4": b"film",
        "v.txt": b"\xef\xbb\xbfa film\r\n",
        "bad.jpg": b"",
        "bad.txt": b"\xff",
        "lone.txt": b"no image",
    }
    dataset = WebDataset(path := write_tar(tmp_path / "0.tar", shard))
    assert (dataset[0].key, dataset[0].captions) == ("d.1/x", ["from json"])
    assert dataset[0].image.read() == storage.read_bytes(dataset[0].image.location) == b"photo"
    assert (dataset[1].image, dataset[1].video.read(), dataset[1].captions) == (None, b"film", ["a film"])
    for index, message in [(2, "bad: its text"), (3, "lone: this sample has no image")]:
        with pytest.raises(DataError, match=message):
            dataset[index]
    chosen = WebDataset(path, media_field="seg.png", text_field="alt")[0]
    assert (chosen.image.read(), chosen.captions) == (b"mask", ["p", "q"])


def test_faulty_tars_are_refused_by_name(tmp_path, monkeypatch):
    path = tmp_path / "0.tar"
    write_tar(path, members(RECORDS))
    data = path.read_bytes()
    with tarfile.open(path) as tar:
        boundary = tar.getmembers()[4].offset
    for length in (0, 100, 700, boundary, boundary + 20):
        path.write_bytes(data[:length])
        with pytest.raises(DataError, match=r"0\.tar: this tar is truncated"):
            WebDataset(str(path))
    for mode in ("gz", "bz2", "xz"):
        with pytest.raises(DataError, match=r"0\.tar: this tar is compressed"):
            WebDataset(write_tar(path, members(RECORDS), f"w:{mode}"))
    with pytest.raises(DataError, match="a has two jpg"):
        WebDataset(write_tar(path, {"a.jpg": b"", "a.JPG": b""}))
    with pytest.raises(DataError, match="of a are not adjacent"):
        WebDataset(write_tar(path, {"a.jpg": b"", "b.jpg": b"", "a.txt": b""}))
    monkeypatch.setattr("uniloader.datasets.shards.webdataset.MAX_TEXT_BYTES", 3)
    with pytest.raises(DataError, match=r"k0\.txt: the text is over the limit"):
        WebDataset(write_tar(path, members(RECORDS)))


def test_the_real_shard(real_data):
    path = real_data / "wds-cc12m/cc12m-train-0000.tar"
    with tarfile.open(path) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    found = contents(WebDataset(str(path)))
    assert len(found) == 32
    assert found == [
        (key, [files[f"{key}.txt"].decode().strip()], files[f"{key}.jpg"]) for key, _, _ in found
    ]


def test_hugging_face_parquet(tmp_path):
    (tmp_path / "2.png").write_bytes(b"two")
    images = [{"bytes": b"one", "path": "1.png"}, {"bytes": None, "path": "2.png"}, None]
    dataset = ParquetDataset(
        path := parquet(tmp_path / "t.parquet", image=images, text=[["a", "b"], [], None])
    )
    assert [(dataset[i].key, dataset[i].captions, media_bytes(dataset[i])) for i in (0, 1)] == [
        ("t.parquet#0", ["a", "b"], b"one"),
        ("t.parquet#1", [], b"two"),
    ]
    with pytest.raises(DataError, match="parquet#2: the row has no image"):
        media_bytes(dataset[2])
    with pytest.raises(DataError, match="no column txet .*Did you mean text"):
        ParquetDataset(path, text_column="txet")
    dataset = ParquetDataset(parquet(path, photo=["2.png"], words=["w"], id=[7]), "photo", "words", "id")
    assert contents(dataset) == [("7", ["w"], b"two")]
    with pytest.raises(DataError, match="The columns are: photo, words, id"):
        ParquetDataset(path)


def test_img2dataset_parquet_drops_failures_and_joins_its_tar_by_key(tmp_path):
    status = ["success", "failed_to_download", "failed_to_resize", "failed_to_download", "success"]
    columns = {"key": [r.key for r in RECORDS], "caption": TEXTS, "status": status}
    write_tar(tmp_path / "0.tar", members([RECORDS[4], RECORDS[0]]))
    images = [jpeg(0), None, None, None, jpeg(4)]
    for path in (
        parquet(tmp_path / "0.parquet", **columns),
        parquet(tmp_path / "1.parquet", **columns, jpg=images),
    ):
        assert contents(ParquetDataset(path)) == [EXPECTED[0], EXPECTED[4]]
        assert ParquetDataset(path).shard_sizes() == [1, 1]


def test_a_window_of_groups_is_read_once_and_only_on_demand(tmp_path, monkeypatch):
    monkeypatch.setattr("uniloader.datasets.shards.groups._MAX_GROUP_BYTES", 1)
    dataset = ParquetDataset(parquet(tmp_path / "t.parquet", jpg=[b"%d" % i for i in range(40)]))
    read_group, reads = dataset.read_group, []
    dataset.read_group = lambda file, group: reads.append(group) or read_group(file, group)
    records = [dataset[i] for i in range(40)]
    assert reads == []
    for i in [0, 2, 4, 6, 1, 3, 5, 7, *range(8, 40), 0]:
        assert records[i].image.read() == b"%d" % i
    assert reads == [*range(20), 0]


def test_chunks(tmp_path):
    table = pa.table({"image": ["a.jpg", "a.jpg"], "caption": ["x", "y"], "image_bytes": [b"1", b"1"]})

    def write(table):
        with pa.ipc.new_file(str(tmp_path / "0.pa"), table.schema) as writer:
            writer.write_table(table, max_chunksize=1)
        return str(tmp_path)

    dataset = ArrowChunks(write(table))
    assert contents(dataset) == [("0.pa#0", ["x"], b"1"), ("0.pa#1", ["y"], b"1")]
    assert dataset[0].media_id == dataset[1].media_id
    with pytest.raises(ConfigError, match="holds chunks already"):
        ArrowChunks.write(RECORDS, tmp_path)
    with pytest.raises(DataError, match="newer format"):
        ArrowChunks(write(table.replace_schema_metadata({"uniloader.chunks.version": "2"})))
    with pytest.raises(DataError, match="needs the columns"):
        ArrowChunks(write(table.drop_columns("image_bytes")))
    (tmp_path / "0.pa").write_bytes(bytes(64))
    with pytest.raises(DataError, match="legacy chunk"):
        ArrowChunks(str(tmp_path))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full, a device that is always full")
@pytest.mark.parametrize("kind", [WebDataset, ParquetDataset, ArrowChunks])
def test_mutated_shards_raise_only_data_errors(tmp_path, kind):
    records = [Record(key=f"k{i}", captions=["some text"], image=b"pixels") for i in range(3)]
    path = {
        WebDataset: lambda: write_tar(tmp_path / "0.tar", members(records)),
        ParquetDataset: lambda: parquet(tmp_path / "0.parquet", jpg=[b"pixels"] * 3, text=TEXTS[:3]),
        ArrowChunks: lambda: ArrowChunks.write(records, tmp_path)[0],
    }[kind]()
    survivors = 0
    for data in [storage.read_bytes(path), *mutations(storage.read_bytes(path), 100)]:
        with open(path, "wb") as file:
            file.write(data)
        with contextlib.suppress(DataError):
            contents(kind(path))
            survivors += 1
    assert 0 < survivors < 100


def test_two_thousand_shards_with_256_descriptors(tmp_path):
    cell = b64(0)
    for i in range(2000):
        write_tar(tmp_path / f"{i:04d}.tar", {f"{i}.jpg": b"%d" % i})
        write_tsv(tmp_path / f"{i}.tsv", [[str(i), cell]])
    (tmp_path / "img.list").write_text("\n".join(f"{i}.tsv" for i in range(2000)))
    (tmp_path / "t.yaml").write_text("{composite: true, img: img.list}")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        open_before = len(os.listdir("/dev/fd"))
        tars, tsvs = WebDataset(str(tmp_path)), TsvDataset(str(tmp_path / "t.yaml"))
        assert [data for _, _, data in contents(tars)] == [b"%d" % i for i in range(2000)]
        assert [data for _, _, data in contents(tsvs)] == [jpeg(0)] * 2000
        assert all(storage.read_bytes(tars[i].image.location) == b"%d" % i for i in range(300))
        assert len(os.listdir("/dev/fd")) <= open_before
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_an_outage_inside_pyarrow_stays_an_outage(tmp_path, monkeypatch):
    def down(offset, length):
        raise ResourceError("the store is down")

    dataset = ParquetDataset(parquet(tmp_path / "t.parquet", jpg=[b"1"]))
    monkeypatch.setattr(
        storage, "open_binary", lambda path, stamp: open_ranged(down, storage.stamp(path).size)
    )
    with pytest.raises(ResourceError, match="the store is down"):
        dataset[0].image.read()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full, a device that is always full")
@pytest.mark.parametrize("kind", [WebDataset, ParquetDataset, ArrowChunks])
def test_remote_scans_end_when_the_index_cannot_be_written(tmp_path, monkeypatch, kind):
    for number, record in enumerate(RECORDS):
        write_tar(tmp_path / f"{number}.tar", members([record]))
        parquet(tmp_path / f"{number}.parquet", jpg=[record.image])
    ArrowChunks.write(RECORDS, tmp_path, chunk_size=1)
    monkeypatch.setattr(index_cache, "open", lambda path, mode: open("/dev/full", mode, 0), raising=False)  # noqa: SIM115
    before = set(threading.enumerate())
    with pytest.raises(ResourceError, match="cannot write the index") as kept:
        kind(f"file://{tmp_path}")
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive(), f"{thread.name} outlives {kept.value!r}"

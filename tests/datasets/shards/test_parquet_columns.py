import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.datasets.shards.test_shards import parquet
from tests.io.containers import contents, jpeg, write_tar
from tests.io.video.painted import write_video
from uniloader import DataError
from uniloader.datasets.shards.arrow_chunks import ArrowChunks
from uniloader.datasets.shards.parquet import ParquetDataset
from uniloader.datasets.shards.webdataset import WebDataset
from uniloader.io.images.media import read_media
from uniloader.structures.record import split_media
from uniloader.utils import notes

PICTURES = [jpeg(n) for n in range(3)]
NAMES = [f"{n}.jpg" for n in range(3)]
CELLS = [{"bytes": data, "path": None} for data in PICTURES]
TEXTS = ["one", "two", "three"]


def pictures(dataset):
    return [[read_media(single.image) for single in split_media(record)] for record in dataset]


@pytest.mark.parametrize("name", ["image", "photo", "frame_7"])
@pytest.mark.parametrize(
    "column",
    [
        pa.array(NAMES).dictionary_encode(),
        pa.array(NAMES, pa.large_string()),
        pa.array(PICTURES).dictionary_encode(),
        pa.array(PICTURES, pa.large_binary()),
        pa.array(CELLS),
        pa.array([{"bytes": None, "path": name} for name in NAMES]),
        pa.StructArray.from_arrays(
            [pa.array(PICTURES), pa.array(NAMES).dictionary_encode()], ["bytes", "path"]
        ),
        pa.array([[cell] for cell in CELLS]),
        pa.array([[data] for data in PICTURES], pa.large_list(pa.binary())),
        pa.array([[name] for name in NAMES], pa.list_(pa.string(), 1)),
        pa.array([{"inner": cell, "score": 1} for cell in CELLS]),
    ],
    ids=lambda column: str(column.type),
)
def test_pictures_of_any_type_are_found_under_any_name(tmp_path, name, column):
    for file, data in zip(NAMES, PICTURES, strict=True):
        (tmp_path / file).write_bytes(data)
    path = parquet(tmp_path / "t.parquet", **{name: column}, text=TEXTS, digest=[b"\0\1"] * 3)
    assert pictures(ParquetDataset(path)) == [[data] for data in PICTURES]


@pytest.mark.parametrize(
    "column",
    [
        pa.array(TEXTS).dictionary_encode(),
        pa.array([text.encode() for text in TEXTS]),
        pa.array([[text, None] for text in TEXTS], pa.large_list(pa.large_string())),
        pa.array([{"caption": text, "thumbnail": b"x"} for text in TEXTS]),
    ],
    ids=lambda column: str(column.type),
)
def test_captions_of_any_type(tmp_path, column):
    dataset = ParquetDataset(parquet(tmp_path / "t.parquet", jpg=PICTURES, text=column))
    assert [(captions, data) for _, captions, data in contents(dataset)] == [
        ([t], p) for t, p in zip(TEXTS, PICTURES, strict=True)
    ]


def test_lists_of_any_length_and_several_columns_of_bytes(tmp_path):
    lists = [CELLS[::-1], None, CELLS[:1]]
    meta = pa.array([[("alt", text)] for text in TEXTS], pa.map_(pa.string(), pa.string()))
    path = parquet(tmp_path / "t.parquet", pics=lists, mask=[b"\0a", b"\0b", b"\0c"], meta=meta)
    dataset = ParquetDataset(path, fields={"images": "pics", "mask": "mask", "captions": "meta.alt"})
    assert pictures(dataset) == [PICTURES[::-1], [], PICTURES[:1]]
    assert [(r.captions[0], r.extra["mask"].read()) for r in dataset] == list(
        zip(TEXTS, [b"\0a", b"\0b", b"\0c"], strict=True)
    )
    assert len({image.location for image in dataset[0].images}) == 3


def test_a_video_is_told_by_its_bytes(tmp_path):
    write_video(tmp_path / "v.mp4", 3)
    record = ParquetDataset(
        parquet(tmp_path / "t.parquet", clip=[(tmp_path / "v.mp4").read_bytes()], text=["x"])
    )[0]
    assert (record.image, record.video.read()) == (None, (tmp_path / "v.mp4").read_bytes())


def test_rival_columns_are_refused_and_unread_ones_named(tmp_path, caplog):
    path = parquet(tmp_path / "t.parquet", before=PICTURES, after=PICTURES[::-1], text=TEXTS)
    with pytest.raises(DataError, match=r"any of before, after .*\{images: \[before, after\]\}"):
        ParquetDataset(path)
    assert pictures(ParquetDataset(path, fields={"images": ["before", "after"]}))[0] == [
        PICTURES[0],
        PICTURES[2],
    ]
    with pytest.raises(DataError, match="any of text, caption could give the captions"):
        ParquetDataset(parquet(path, jpg=PICTURES, text=TEXTS, caption=NAMES))
    with notes.collected() as said:
        assert ParquetDataset(parquet(path, photo=PICTURES, text=TEXTS))[0].image
    assert any(remark.kind == "correction" and "photo" in remark.text for remark in said)
    path = parquet(path, url=[f"memory://b/{name}" for name in NAMES], text=TEXTS)
    assert ParquetDataset(path)[0].image is None
    assert re.search(r"WARNING.*does not read url\. Set FIELDS: \{image: url\}", caplog.text)
    assert ParquetDataset(path, fields={"image": "url"})[0].image == "memory://b/0.jpg"
    ParquetDataset(parquet(path, image_b64=["/9j/4AAQ"], text=["x"]))
    assert "does not read image_b64" in caplog.text
    with pytest.raises(DataError, match="not clear which columns"):
        ParquetDataset(parquet(path, photo=PICTURES, id=TEXTS))
    assert len(ParquetDataset(path, fields={"image": "photo", "captions": []})) == 3


def test_each_file_is_read_by_its_own_columns(tmp_path):
    parquet(tmp_path / "0.parquet", jpg=PICTURES[:1], text=TEXTS[:1])
    pq.write_table(pa.table({"jpg": PICTURES, "text": TEXTS})[:0], tmp_path / "1.parquet")
    parquet(tmp_path / "2.parquet", caption=TEXTS[1:], photo=CELLS[1:])
    assert [(c[0], data) for _, c, data in contents(ParquetDataset(tmp_path))] == list(
        zip(TEXTS, PICTURES, strict=True)
    )


def test_a_rotten_page_is_found_by_its_checksum(tmp_path):
    table, path = pa.table({"jpg": PICTURES, "text": TEXTS}), tmp_path / "t.parquet"
    pq.write_table(
        table, path, row_group_size=2, compression="none", write_statistics=False, write_page_checksum=True
    )
    content = bytearray(path.read_bytes())
    content[content.index(PICTURES[2]) + 700] ^= 1
    path.write_bytes(content)
    dataset = ParquetDataset(path)
    assert dataset[0].image.read() == PICTURES[0]
    with pytest.raises(DataError, match=r"t\.parquet: .*checksum"):
        dataset[2].image.read()


@pytest.mark.slow
def test_over_2_gib_of_pictures_in_one_row_group(tmp_path):
    blobs = [data.ljust(1 << 20, b"\0") for data in PICTURES]
    piece = pa.array([{"bytes": blobs[n % 3], "path": "a.jpg"} for n in range(30)])
    table = pa.table({"image": pa.chunked_array([piece] * 70), "text": np.arange(2100).astype(str)})
    pq.write_table(table, path := tmp_path / "t.parquet", dictionary_pagesize_limit=1 << 24)
    assert pq.read_metadata(path).num_row_groups == 1
    dataset = ParquetDataset(path)
    assert [dataset[n].image.read() == blobs[n % 3] for n in (0, 2099)] == [True, True]


@pytest.mark.parametrize("kind", [ParquetDataset, ArrowChunks, WebDataset])
def test_another_format_is_called_by_its_name(tmp_path, kind):
    table = pa.table({"image": CELLS, "text": TEXTS})
    (folder := tmp_path / "train").mkdir()
    with pa.ipc.new_stream(str(stream := folder / "data-00000-of-00001.arrow"), table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(DataError, match="an Arrow stream. Read it with HuggingFaceDataset"):
        kind(stream)
    for file in (folder / "state.json", folder / "dataset_info.json", tmp_path / "dataset_dict.json"):
        file.write_text(json.dumps({"a": 1}))
    for files in (folder, stream, folder / "*", tmp_path):
        with pytest.raises(DataError, match="`save_to_disk`. Give it to HuggingFaceDataset"):
            kind(files)
    pq.write_table(pa.ipc.open_stream(str(stream)).read_all(), converted := tmp_path / "data.parquet")
    assert pictures(ParquetDataset(converted)) == [[data] for data in PICTURES]
    (folder / "state.json").unlink()
    other, reader = (write_tar(folder / "0", {"a.jpg": b""}), WebDataset)
    if kind is WebDataset:
        other, reader = converted.rename(folder / "1"), ParquetDataset
    with pytest.raises(DataError, match=f"Read it with {reader.__name__}"):
        kind(other)
    assert len(reader(other)) > 0


@pytest.mark.parametrize(
    "rival",
    [
        {"caption": TEXTS},
        {"caption": pa.nulls(3, pa.string())},
        {"captions": [[], [], []]},
        {"video": pa.nulls(3, pa.binary())},
        {"video": pa.nulls(3, pa.array(CELLS).type)},
    ],
)
def test_an_empty_column_or_a_copy_is_no_second_reading(tmp_path, caplog, rival):
    dataset = ParquetDataset(parquet(tmp_path / "a.parquet", image=CELLS, text=TEXTS, **rival))
    assert [(c[0], data) for _, c, data in contents(dataset)] == list(zip(TEXTS, PICTURES, strict=True))
    assert "WARNING" not in caplog.text


def test_columns_that_differ_only_late_are_two_readings(tmp_path):
    late = {"caption": ["a"] * 99 + ["b"]}, {"video": [None] * 99 + PICTURES[:1]}
    for rival in late:
        with pytest.raises(DataError, match="could give the"):
            ParquetDataset(parquet(tmp_path / "a.parquet", jpg=PICTURES[:1] * 100, text=["a"] * 100, **rival))


@pytest.mark.parametrize("cells", [PICTURES, CELLS])
def test_among_several_columns_of_pictures_an_empty_cell_is_no_picture(tmp_path, cells):
    path = parquet(tmp_path / "a.parquet", image_1=[*cells[:2], None], image_2=[None, *cells[1:]], text=TEXTS)
    dataset = ParquetDataset(path, fields={"images": "image_*"})
    expected = [PICTURES[:1], PICTURES[1:2] * 2, PICTURES[2:]]
    assert [[image.read() for image in dataset[i].images] for i in range(3)] == expected
    dataset = ParquetDataset(path, fields={"image": "image_1", "video": "image_2"})
    assert (dataset[0].image.read(), dataset[0].video) == (PICTURES[0], None)
    assert (dataset[2].image, dataset[2].video.read()) == (None, PICTURES[2])


def test_one_value_that_looks_like_a_file_does_not_make_a_column_of_pictures(tmp_path):
    texts = ["see a.jpg", "a cat", "a dog"]
    assert ParquetDataset(parquet(tmp_path / "a.parquet", text=TEXTS, page=texts))[0].image is None
    assert ParquetDataset(parquet(tmp_path / "b.parquet", jpg=PICTURES, blip_caption=texts))[1].captions == [
        "a cat"
    ]

"""What holds for every caption format."""

import contextlib
import pickle
import random

import pytest

from tests.datasets.caption_files import PAIRS, WRITERS, build
from uniloader import DataError

every_format = pytest.mark.parametrize("name", WRITERS)


def load(folder, name, data, **options):
    (folder / "captions").write_bytes(data if isinstance(data, bytes) else data.encode())
    return build(folder, {"NAME": name, "ANNOTATIONS": "captions", **options})


@every_format
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.rstrip(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["clean", "BOM", "CRLF", "blank lines", "no final newline", "UTF-16"],
)
def test_files_as_people_save_them(tmp_path, name, save):
    dataset = pickle.loads(pickle.dumps(load(tmp_path, name, save(WRITERS[name](PAIRS)), IMAGE_ROOT=".")))
    assert [(r.image, r.captions) for r in dataset] == [(f"{tmp_path}/{n}", [t]) for n, t in PAIRS.items()]
    assert len({record.key for record in dataset}) == len(PAIRS)


@every_format
def test_names_keep_their_meaning(tmp_path, name):
    expected = {
        "sub\\a.jpg": f"{tmp_path}/sub/a.jpg",
        "./b.jpg": f"{tmp_path}/b.jpg",
        "../c.jpg": f"{tmp_path}/../c.jpg",
        ".d.jpg": f"{tmp_path}/.d.jpg",
        "/elsewhere/e.jpg": "/elsewhere/e.jpg",
        "train.zip@/f.jpg": f"{tmp_path}/train.zip@/f.jpg",
    }
    dataset = load(tmp_path, name, WRITERS[name](dict.fromkeys(expected, "x")), IMAGE_ROOT=".")
    assert [record.image for record in dataset] == list(expected.values())


@every_format
def test_without_a_root_files_are_looked_for_beside_the_annotations(tmp_path, name, caplog):
    text = WRITERS[name]({"a.jpg": "x", "/abs/b.jpg": "y", "memory://bucket/c.jpg": "z"})
    assert [r.image for r in load(tmp_path, name, text)] == [None, "/abs/b.jpg", "memory://bucket/c.jpg"]
    assert "text only" in caplog.text
    (tmp_path / "a.jpg").touch()
    assert load(tmp_path, name, text)[0].image == f"{tmp_path}/a.jpg"


@every_format
def test_a_name_with_a_video_extension_gives_a_video(tmp_path, name):
    dataset = load(tmp_path, name, WRITERS[name]({"a.MP4": "x", "mp4": "y"}), IMAGE_ROOT=".")
    assert [(r.image, r.video) for r in dataset] == [(None, f"{tmp_path}/a.MP4"), (f"{tmp_path}/mp4", None)]


@every_format
def test_clean_up_is_off_unless_asked_for(tmp_path, name):
    cleaned = {"<PERSON> rides": "person rides.", "route 66": "route 66.", "go!": "go!", "café": "café"}
    text = WRITERS[name]({f"{i}.jpg": caption for i, caption in enumerate(cleaned)})
    assert [r.captions[0] for r in load(tmp_path, name, text)] == list(cleaned)
    dataset = load(tmp_path, name, text, ADD_FULL_STOP=True, REPLACE={"<PERSON>": "person"})
    assert [r.captions[0] for r in dataset] == list(cleaned.values())


@every_format
def test_a_file_without_records_is_refused(tmp_path, name):
    with pytest.raises(DataError, match="captions: there are no records"):
        load(tmp_path, name, WRITERS[name]({}))


@every_format
def test_a_missing_folder_is_named(tmp_path, name):
    with pytest.raises(DataError, match="no folder .*images"):
        load(tmp_path, name, WRITERS[name](PAIRS), IMAGE_ROOT="images")


@pytest.mark.parametrize("name", [*WRITERS, "TextCorpus", "ImageFolder"])
def test_damaged_files_give_records_or_a_data_error(tmp_path, name):
    rng = random.Random(name)
    splinters = [
        *(bytes([c]) for c in b'"\\,;\t\r\n{}[]:#\0\xff\x81'),
        b"null",
        b"1e999",
        b"\\ud800",
        b"[" * 3000,
    ]
    refused = 0
    for case in range(120):
        listing, writer = rng.choice(
            [("metadata.csv", "TableCaptions"), ("metadata.jsonl", "JsonLinesCaptions")]
        )
        text = WRITERS.get(name, WRITERS[writer])(PAIRS)
        data = bytearray((text.replace("image", "file_name") if name == "ImageFolder" else text).encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 3, 12])] = rng.choice([b"", *splinters])
        (folder := tmp_path / str(case)).mkdir()
        (folder / listing).write_bytes(data)
        option = {"TextCorpus": {"FILES": listing}, "ImageFolder": {"ROOT": "."}}.get(
            name, {"ANNOTATIONS": listing}
        )
        refused += 1
        with contextlib.suppress(DataError):
            records = list(build(folder, {"NAME": name, **option}))
            assert all(isinstance(text, str) for record in records for text in record.captions)
            refused -= 1
    assert 0 < refused < 120


@pytest.mark.parametrize(
    ("name", "annotations", "options", "records", "captions"),
    [
        (
            "CocoCaptions",
            "coco-mini/annotations/captions_train2017.json",
            {"IMAGE_ROOT": "coco-mini/train2017"},
            80,
            400,
        ),
        (
            "CocoCaptions",
            "coco-mini/annotations/captions_extra.json",
            {"IMAGE_ROOT": "coco-mini/val2017"},
            80,
            400,
        ),
        (
            "CocoCaptions",
            "coco-mini/annotations/captions_val2017.json",
            {"IMAGE_ROOT": "coco-mini/val2017"},
            79,
            395,
        ),
        ("CocoCaptions", "coco-val2017-captions/captions_val2017.json", {}, 5000, 25014),
        ("KarpathyCaptions", "coco-karpathy/coco_dataset_test.json", {"SPLIT": "all"}, 10, 50),
        ("KarpathyCaptions", "coco-karpathy/coco_dataset_test.json", {"SPLIT": "train"}, 6, 30),
        ("KarpathyCaptions", "coco-karpathy/coco_dataset_test.json", {"SPLIT": "val"}, 2, 10),
        ("KarpathyCaptions", "coco-karpathy/coco_dataset_test.json", {"SPLIT": "test"}, 2, 10),
        ("KarpathyCaptions", "coco-albef-json/coco_test.json", {}, 5000, 25009),
        ("FlickrCaptions", "flickr30k-jsonl/valid_ann.jsonl", {}, 1014, 5070),
        ("TableCaptions", "msrvtt-captions/MSRVTT_JSFUSION_test.csv", {}, 1000, 1000),
    ],
)
def test_real_files_give_their_known_counts(real_data, name, annotations, options, records, captions):
    found = list(build(real_data, {"NAME": name, "ANNOTATIONS": annotations, **options}))
    assert len(found) == len({record.key for record in found}) == records
    assert sum(len(record.captions) for record in found) == captions
    assert all((real_data / record.image).is_file() if options else record.image is None for record in found)

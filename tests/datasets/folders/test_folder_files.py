import io
import pickle
import tarfile
import zipfile

import av
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from tests.datasets.folder_files import fill, read, summary
from tests.io.video.painted import numbers_in, painted_frame, write_video
from uniloader import ConfigError, DataError
from uniloader.datasets import FrameFolder, ImageFolder, ParquetDataset, VideoFolder, WebDataset
from uniloader.io.images.decoding import open_image
from uniloader.io.video.clip import open_clip
from uniloader.utils.errors import ResourceError


@pytest.mark.parametrize("name", ["a.caption", "a.jpg.txt", "a.TXT", "a.jpg.caption", "a.captions"])
def test_caption_files_under_their_usual_names(tmp_path, name):
    dataset, said = read(fill(tmp_path, "10_x/a.jpg", "5_y/b.jpg", **{f"10_x/{name}": "a disc"}))
    assert summary(dataset) == [("10_x/a.jpg", "a disc"), ("5_y/b.jpg",)]
    assert f"1 like x{name[1:]}" in said["choice"]
    assert "1 of 2 files have no caption file: 5_y/b.jpg" in said["warning"]
    assert "captions now come from" in said["correction"]


def test_txt_comes_first_and_the_option_chooses_another(tmp_path):
    dataset, said = read(fill(tmp_path, "a.jpg", **{"a.txt": "tags", "a.caption": "prose"}))
    assert (summary(dataset), said["correction"]) == ([("a.jpg", "tags")], "")
    assert "Left out 1 .caption files: a.caption." in said["warning"]
    assert "set CAPTION_EXTENSION to .caption" in said["warning"]
    assert summary(read(tmp_path, CAPTION_EXTENSION=".caption")[0]) == [("a.jpg", "prose")]


def test_two_other_caption_files_are_refused_until_one_is_named(tmp_path):
    fill(tmp_path, "a.jpg", **{"a.jpg.txt": "tags", "a.caption": "prose"})
    with pytest.raises(ConfigError, match="any of a.caption, a.jpg.txt. Set CAPTION_EXTENSION .* .caption"):
        read(tmp_path)
    for ending, text in {"caption": "prose", ".jpg.txt": "tags", ".txt": "tags"}.items():
        assert read(tmp_path, CAPTION_EXTENSION=ending)[0][0].captions == [text]
    with pytest.raises(ConfigError, match="ends in .tags. It holds .* Correct or remove CAPTION_EXTENSION"):
        read(tmp_path, CAPTION_EXTENSION="tags")


def test_an_unknown_kind_of_caption_file_is_reported_before_folder_names_stand_in(tmp_path):
    said = read(fill(tmp_path, "x/a.jpg", "y/b.jpg", **{"x/a.tags": "red", "y/b.tags": "blue"}))[1]
    assert "names of 2 folders: x, y" in said["choice"]
    assert "set CAPTION_EXTENSION to .tags" in said["warning"]
    assert [record.captions for record in read(tmp_path, CAPTION_EXTENSION=".tags")[0]] == [["red"], ["blue"]]


def test_a_whole_file_as_one_caption(tmp_path):
    fill(
        tmp_path, "a.png", "b.png", **{"a.txt": "\ufeffSubject:\r\nA disc.\r\n\r\nWhite.\r\n", "b.txt": "\n"}
    )
    dataset, said = read(tmp_path)
    assert dataset[0].captions == ["Subject:", "A disc.", "White."]
    assert "ONE_CAPTION_PER_FILE: true keeps a file whole" in said["choice"]
    whole = read(tmp_path, ONE_CAPTION_PER_FILE=True)[0]
    assert [record.captions for record in whole] == [["Subject:\nA disc.\n\nWhite."], []]


def test_a_caption_file_in_another_encoding(tmp_path):
    (fill(tmp_path, "a.png") / "a.txt").write_text("红色的圆", "gbk")
    with pytest.raises(DataError, match="a.txt, line 1: .* set ENCODING"):
        read(tmp_path)[0][0]
    assert read(tmp_path, ENCODING="gbk")[0][0].captions == ["红色的圆"]


def test_files_of_unknown_type_are_reported_at_every_start(tmp_path):
    assert not read(fill(tmp_path, "a.jpg", "README.md", "LICENSE", "Thumbs.db"))[1]["warning"]
    fill(tmp_path, "b.CR2", "c.CR2", "d.HEIC")
    for _ in range(2):
        dataset, said = read(tmp_path)
        assert [record.key for record in dataset] == ["a.jpg", "d.HEIC"]
        assert "Left out 2 .CR2, " in said["warning"]
        assert "b.CR2, c.CR2" in said["warning"]
        assert said["correction"] == "it now also reads 1 .HEIC files."


def test_an_original_beside_its_converted_copy_is_left_out(tmp_path):
    fill(tmp_path, "a/1.heic", "a/1.jpg", "a/2.jpg", "a/2.pgm", "a/3.jpg")
    dataset, said = read(tmp_path)
    assert ([record.key for record in dataset], said["correction"]) == (["a/1.jpg", "a/2.jpg", "a/3.jpg"], "")
    assert "a/1.heic, a/2.pgm" in said["warning"]
    assert [name[-5:] for name in FrameFolder(str(tmp_path))[0].video] == ["1.jpg", "2.jpg", "3.jpg"]


@pytest.mark.parametrize("kind", ["jpe", "apng", "jp2", "j2k", "pgm", "pbm", "pnm", "tga", "pcx", "qoi"])
def test_the_rarer_pictures_decode(tmp_path, kind):
    if Image.registered_extensions()[f".{kind}"] not in Image.SAVE:
        pytest.skip(f"this Pillow cannot write the {kind} file to be read")
    Image.new({"pgm": "L", "pbm": "1"}.get(kind, "RGB"), (8, 6), "white").save(tmp_path / f"a.{kind}")
    pixels = open_image(ImageFolder(str(tmp_path))[0].image).decode(1.0)[0]
    assert (pixels.shape, pixels.min()) == ((6, 8, 3), 255)


@pytest.mark.parametrize(
    ("kind", "container", "codec"),
    [
        ("mts", "mpegts", "libx264"),
        ("m2ts", "mpegts", "libx264"),
        ("3g2", "3g2", "mpeg4"),
        ("f4v", "f4v", "libx264"),
        ("asf", "asf", "wmv2"),
        ("vob", "vob", "mpeg2video"),
        ("mxf", "mxf", "mpeg2video"),
        ("qt", "mov", "libx264"),
        ("y4m", "yuv4mpegpipe", "rawvideo"),
    ],
)
def test_the_rarer_videos_decode(tmp_path, kind, container, codec):
    with av.open(str(tmp_path / f"a.{kind}"), "w", container) as file:
        stream = file.add_stream(codec, rate=25)
        stream.height, stream.width = painted_frame(0).shape[:2]
        for number in range(5):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(painted_frame(number), "rgb24")))
        file.mux(stream.encode())
    assert numbers_in(open_clip(VideoFolder(str(tmp_path))[2]).decode()[0]) == [2, 3, 4]


def test_a_folder_of_animations_is_one_of_videos(tmp_path):
    first, *others = (Image.fromarray(painted_frame(number)) for number in range(4))
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, duration=40)
    assert numbers_in(open_clip(VideoFolder(str(tmp_path))[1]).decode()[0]) == [1, 2, 3]
    write_video(tmp_path / "b.mp4", 3)
    write_video(tmp_path / "more/c.mp4", 3)
    dataset, said = read(tmp_path, name="VideoFolder")
    assert [record.key for record in dataset] == ["b.mp4#0"]
    assert "Left out 1 .gif files: a.gif" in said["warning"]
    assert "Sub-folders are not searched: more" in said["warning"]


def test_a_video_that_is_replaced_in_mid_run_is_named(tmp_path):
    write_video(tmp_path / "a.mp4", 4)
    dataset = VideoFolder(str(tmp_path))
    write_video(tmp_path / "a.mp4", 6)
    with pytest.raises(ResourceError, match="a.mp4 has been changed"):
        open_clip(dataset[0])


@pytest.mark.parametrize("reader", [ImageFolder, FrameFolder])
def test_a_spawned_worker_rebuilds_a_deleted_index(tmp_path, private_cache, reader):
    dataset = reader(str(fill(tmp_path, "a/1.png", "a/2.png", "a/3.png", "b/1.png")))
    sent, expected = pickle.dumps(dataset), summary(dataset)
    for file in private_cache.rglob("*.arrow"):
        file.unlink()
    assert summary(pickle.loads(sent)) == expected


def png():
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_containers_are_sent_to_what_reads_them(tmp_path):
    for name in ("parquet", "tar", "zip"):
        (tmp_path / name).mkdir()
    pyarrow.parquet.write_table(pa.table({"image": [png()], "text": ["x"]}), tmp_path / "parquet/a.parquet")
    with tarfile.open(tmp_path / "tar/a.tar", "w") as archive:
        archive.add(fill(tmp_path, **{"a.png": "x"}) / "a.png", "a.png")
    with zipfile.ZipFile(tmp_path / "zip/a.zip", "w") as zipped:
        zipped.writestr("a.png", png())
    for name, reader in {"parquet": ParquetDataset, "tar": WebDataset}.items():
        with pytest.raises(
            DataError, match=f"It holds 1 .{name} files. .* use {reader.__name__}, with FILES"
        ):
            ImageFolder(str(tmp_path / name))
        assert len(reader(f"{tmp_path}/{name}/*.{name}")) == 1
    with pytest.raises(DataError, match="end ROOT with a.zip@"):
        ImageFolder(str(tmp_path / "zip"))
    assert len(ImageFolder(f"{tmp_path}/zip/a.zip@")) == 1


def test_videos_and_frames_are_sent_to_what_reads_them(tmp_path):
    write_video(tmp_path / "videos/clips/a.mp4", 3)
    fill(tmp_path / "frames/a", "1.png", "2.png", "3.png")
    for reader, root, advice in [
        (FrameFolder, "videos/clips", "use VideoFolder"),
        (VideoFolder, "videos", "set SPLIT to one of clips"),
        (VideoFolder, "frames", "use FrameFolder"),
        (FrameFolder, "frames/a", "move them into a sub-folder"),
    ]:
        with pytest.raises(DataError, match=advice):
            reader(str(tmp_path / root))
    assert len(VideoFolder(str(tmp_path / "videos"), split="clips")) == 1
    assert len(FrameFolder(str(tmp_path / "frames"))) == 1


def test_a_stray_picture_beside_class_folders_is_named(tmp_path):
    dataset, said = read(fill(tmp_path, "cat/1.jpg", "dog/1.jpg", "cover.jpg"))
    assert (dataset[0].labels, "1 files lie outside them: cover.jpg" in said["warning"]) == (None, True)
    (tmp_path / "cover.jpg").rename(tmp_path / "cat/cover.jpg")
    assert read(tmp_path)[0][0].labels.tolist() == [1]


def test_a_saved_hugging_face_dataset_is_sent_to_its_reader(tmp_path):
    rows = pa.table({"image": [{"bytes": png(), "path": None}], "text": ["x"]})
    fill(tmp_path, "dataset_dict.json", "train/state.json", "train/dataset_info.json")
    with pa.ipc.new_stream(tmp_path / "train/data-00000-of-00001.arrow", rows.schema) as writer:
        writer.write_table(rows)
    for stage in ("train", "test"):
        with pytest.raises(DataError, match="save_to_disk wrote it. Use HuggingFaceDataset"):
            read(tmp_path, stage)


def test_depth_maps_are_not_taken_for_frames(tmp_path):
    fill(
        tmp_path,
        *(name.format(n) for n in range(3) for name in ("a/{}.color.jpg", "a/{}.depth.pgm", "b/{}.pgm")),
    )
    dataset, said = read(tmp_path, name="FrameFolder")
    assert [record.key for record in dataset] == ["a#0", "b#0"]
    assert "Left out 3 .pgm files: a/0.depth.pgm" in said["warning"]


def test_the_ending_that_is_read_already_is_not_advised(tmp_path):
    warning = read(fill(tmp_path, "1.jpg", "1.txt", "1.jpg.txt"))[1]["warning"]
    assert warning == "Left out 1 .txt files: 1.jpg.txt."

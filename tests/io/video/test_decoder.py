import json
import os
import struct
import time
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest

from tests.io.video.painted import (
    B_FRAMES,
    numbers_in,
    painted_frame,
    sequential_frames,
    write_audio,
    write_video,
)
from uniloader import DataError, Record
from uniloader.io import storage
from uniloader.io.images.media import ByteRange
from uniloader.io.video import index as index_module
from uniloader.io.video import pyav_decoder
from uniloader.io.video.clip import VideoFrames, open_clip
from uniloader.io.video.decoding import Decoding
from uniloader.utils.errors import ResourceError

COUNT = 40
OPEN_GOP = {"x264-params": "keyint=10:min-keyint=10:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
UNEVEN = [int(time) for time in np.cumsum([0] + [2, 9, 4, 31] * 10)[:COUNT]]
KINDS = {
    "b-frames.mp4": {},
    "open-gop.mp4": {"options": OPEN_GOP},
    "open-gop.mkv": {"options": OPEN_GOP},
    "open-gop.ts": {"options": OPEN_GOP},
    "refresh.mp4": {"options": {"x264-params": "keyint=8:intra-refresh=1:bframes=0"}},
    "interlaced.mp4": {"options": {"x264-params": "keyint=12:tff=1"}},
    "fragments.mp4": {"mux": {"movflags": "frag_keyframe+empty_moov"}},
    "variable-rate.mp4": {"times": UNEVEN},
    "variable-rate.mkv": {"times": UNEVEN},
    "offset.mp4": {"times": [700 + 4 * n for n in range(COUNT)]},
    "turned-left.mp4": {"turns": 1},
    "upside-down.mp4": {"turns": 2},
    "turned-right.mov": {"turns": 3},
    "h264.avi": {},
    "h264.flv": {},
    "raw.h264": {},
    "hevc.mp4": {
        "codec": "libx265",
        "options": {"preset": "ultrafast", "x265-params": "keyint=10:log-level=none:pools=none"},
    },
    "mpeg4.avi": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"g": "12", "bf": "2"}},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "12"}},
    "windows.wmv": {"codec": "wmv2", "options": {"g": "12"}},
}


@pytest.mark.parametrize("name", KINDS)
def test_random_access_equals_sequential_decoding(tmp_path, name):
    path = write_video(tmp_path / name, COUNT, **KINDS[name])
    expected, video = np.stack(list(sequential_frames(path))), VideoFrames(path)
    assert numbers_in(expected) == list(range(COUNT))
    assert (len(video), video.size, video.index.header.warning) == (COUNT, expected.shape[1:3], "")
    rng = np.random.default_rng(0)
    for numbers in [[n] for n in range(COUNT)] + [rng.permutation(COUNT)[:5].tolist() for _ in range(8)]:
        assert np.array_equal(video.read(numbers), expected[numbers]), numbers
    assert numbers_in(video.read([3, 22], (24, 40))) == [3, 22]
    if times := KINDS[name].get("times"):
        assert video.times == pytest.approx(np.array(times) / 100)


@pytest.mark.parametrize("name", ["open-gop.mp4", "open-gop.ts"])
def test_open_gops_are_entered_at_their_keyframes(tmp_path, name):
    frames = VideoFrames(write_video(tmp_path / name, COUNT, **KINDS[name])).index.frames
    assert frames["keyframe"][[9, 10, 35]].tolist() == frames["packet"][[0, 10, 30]].tolist()


def test_threads_change_no_pixel(tmp_path):
    path = write_video(tmp_path / "a.mp4", COUNT, options=OPEN_GOP)
    numbers = [2, 9, 10, 27, 39]
    assert np.array_equal(
        VideoFrames(path, Decoding(threads=3)).read(numbers), VideoFrames(path).read(numbers)
    )


def test_a_read_does_not_depend_on_the_one_before(tmp_path):
    kinds = [{}, {"colorspace": 1}, {"color_range": 2}, {"pix_fmt": "yuv444p"}]
    videos = [VideoFrames(write_video(tmp_path / f"{n}.mp4", 2, **kind)) for n, kind in enumerate(kinds)]
    ways = [(None, "bilinear"), ((30, 50), "bilinear"), ((30, 50), "bicubic"), ((31, 53), "bicubic")]
    reads = [(video, way) for video in videos for way in ways] + [(v, way) for way in ways for v in videos]
    for video, way in reads:
        with ThreadPoolExecutor(1) as fresh:
            assert np.array_equal(video.read([1], *way), fresh.submit(video.read, [1], *way).result())


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads as Linux lists them")
@pytest.mark.parametrize("threads", [1, 3])
def test_a_read_leaves_no_thread_for_a_fork_to_wait_on(tmp_path, threads):
    video = VideoFrames(write_video(tmp_path / "a.mp4", 2), Decoding(threads=threads))

    def threads_left():
        before = set(os.listdir("/proc/self/task"))
        video.read([1], (30, 50))
        time.sleep(0.05)  # a thread that has been joined is listed a moment longer
        return set(os.listdir("/proc/self/task")) - before

    with ThreadPoolExecutor(1) as fresh:
        assert fresh.submit(threads_left).result() == set()


def test_a_file_that_starts_inside_a_gop_has_the_frames_that_can_be_decoded(tmp_path):
    whole = write_video(tmp_path / "whole.ts", COUNT, options=OPEN_GOP)
    content = Path(whole).read_bytes()
    (cut := tmp_path / "cut.ts").write_bytes(content[len(content) // 188 // 3 * 188 :])
    expected, video = np.stack(list(sequential_frames(cut))), VideoFrames(cut)
    assert 0 < len(video) == len(expected) < COUNT
    assert all(np.array_equal(video.read([n])[0], expected[n]) for n in range(len(video)))


def test_b_frames_whose_timestamps_are_in_the_order_of_decoding(tmp_path):
    with av.open(write_video(tmp_path / "a.mp4", COUNT)) as source, av.open(tmp_path / "b.mp4", "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(p for p in source.demux() if p.size):
            packet.pts = packet.dts = number * packet.duration
            packet.stream = stream
            copy.mux(packet)
    video = VideoFrames(tmp_path / "b.mp4")
    assert [numbers_in(video.read([n]))[0] for n in range(COUNT)] == list(range(COUNT))


def test_every_real_file(real_data):
    files = [f for f in sorted(real_data.glob("video-*/*")) if f.suffix not in ("", ".json")]
    assert len(files) == 26
    rng = np.random.default_rng(0)
    for file in files:
        expected = [zlib.crc32(np.ascontiguousarray(frame)) for frame in sequential_frames(file)]
        video = VideoFrames(file)
        assert (len(video), video.index.header.warning) == (len(expected), ""), file.name
        for numbers in ([0], [len(video) - 1], rng.permutation(len(video))[:6].tolist()):
            found = [zlib.crc32(np.ascontiguousarray(frame)) for frame in video.read(numbers)]
            assert found == [expected[n] for n in numbers], (file.name, numbers)


@pytest.mark.parametrize(
    "name", ["nasa_13013.mp4.stream3", "nasa_13013_rotated.mp4.stream0", "test_non_zero_start.mp4.stream0"]
)
def test_real_timestamps(real_data, name):
    listed = json.loads((real_data / "video-torchcodec" / f"{name}.all_frames_info.json").read_text())
    listed = listed["frames"] if isinstance(listed, dict) else listed
    video = VideoFrames(real_data / "video-torchcodec" / name.rpartition(".")[0])
    assert video.times == pytest.approx([float(frame["pts_time"]) for frame in listed], abs=1e-6)


@pytest.mark.parametrize("container", ["mp4", "mkv"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)]
)
def test_colours_follow_the_matrix_and_the_range(tmp_path, container, full_range, matrix, red, blue):
    rgb = np.array([200, 40, 90])
    luma = rgb @ [red, 1 - red - blue, blue]
    cb, cr = (rgb[2] - luma) / (2 - 2 * blue), (rgb[0] - luma) / (2 - 2 * red)
    planes = [luma, cb, cr] if full_range else [16 + luma * 219 / 255, cb * 224 / 255, cr * 224 / 255]
    with av.open(str(path := tmp_path / f"a.{container}"), "w") as file:
        stream = file.add_stream("libx264", rate=25, width=32, height=32, options={"qp": "0"})
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + full_range
        frame = av.VideoFrame(32, 32, "yuv420p")
        for plane, value in zip(frame.planes, np.rint(np.add(planes, [0, 128, 128])), strict=True):
            plane.update(bytes([int(value)]) * plane.buffer_size)
        file.mux([*stream.encode(frame), *stream.encode()])
    for size in (None, (16, 16)):
        assert VideoFrames(path).read([0], size)[0, 8, 8].tolist() == pytest.approx(rgb.tolist(), abs=3)


@pytest.mark.parametrize("size", [(30, 50), (30, 53), (31, 50), (31, 53), (40, 71), (2, 1)])
def test_scaled_frames_are_right_up_to_their_edges(tmp_path, size):
    video = VideoFrames(write_video(tmp_path / "a.mp4", [np.full((48, 80, 3), (200, 40, 90), np.uint8)]))
    assert np.abs(video.read([0], size).astype(int) - (200, 40, 90)).max() <= 5


def test_a_read_decodes_from_the_keyframe_and_skips_unreferenced_frames(tmp_path, monkeypatch):
    video, decoded, decode = VideoFrames(write_video(tmp_path / "a.mp4", 120)), [], pyav_decoder._decode
    monkeypatch.setattr(pyav_decoder, "_decode", lambda *run: (decoded.append(f) or f for f in decode(*run)))
    assert numbers_in(video.read([104])) == [104]
    assert [frame.pts for frame in decoded] == video.index.frames["packet"][[96, 98, 100, 104]].tolist()


def test_the_index_is_made_once_and_again_when_the_file_changes(tmp_path, monkeypatch, private_cache):
    path = write_video(tmp_path / "a.mp4", 7)
    VideoFrames(path)
    with monkeypatch.context() as patch:
        patch.delattr(index_module, "scan")
        assert len(VideoFrames(path)) == 7
    (stored,) = private_cache.glob("video-*/*/*")
    stored.write_bytes(stored.read_bytes()[:-9])
    assert len(VideoFrames(path)) == 7
    assert len(VideoFrames(write_video(tmp_path / "a.mp4", 9))) == 9


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_videos_in_archives_in_containers_and_in_memory(tmp_path, name):
    content = Path(write_video(tmp_path / name, 30)).read_bytes()
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("stored", content)
        archive.writestr("deflated", content, zipfile.ZIP_DEFLATED)
    (tmp_path / "blob").write_bytes(b"head" + content + b"tail")
    stretch = ByteRange("blob#0", str(tmp_path / "blob"), 4, len(content))
    for media in (f"{tmp_path}/all.zip@/stored", f"{tmp_path}/all.zip@/deflated", stretch, content):
        assert numbers_in(VideoFrames(media).read([1, 17, 29])) == [1, 17, 29]


def test_an_indexed_video_is_read_only_in_part(tmp_path, monkeypatch):
    path = write_video(
        tmp_path / "a.mp4",
        [painted_frame(n, (96, 160)) for n in range(300)],
        options={"qp": "1", "g": "10", "preset": "ultrafast"},
    )
    video, lengths, read = VideoFrames(ByteRange("a", path, 0, os.path.getsize(path))), [], storage.read_bytes
    monkeypatch.setattr(storage, "read_bytes", lambda *where: lengths.append(where[2]) or read(*where))
    assert numbers_in(video.read([205])) == [205]
    assert 0 < sum(lengths) < os.path.getsize(path) / 5


@pytest.mark.parametrize(
    ("start", "end", "span"),
    [
        (0.4, 0.8, (10, 20)),
        (None, 0.1, (0, 3)),
        (1.0, None, (25, 40)),
        (1.5, 99, (38, 40)),
        (0.41, 0.42, (10, 11)),
    ],
)
def test_bounds_count_from_the_first_frame(tmp_path, start, end, span):
    path = write_video(tmp_path / "a.mp4", COUNT, **KINDS["offset.mp4"])
    clip = open_clip(Record(key="a", video=path, start=start, end=end))
    assert numbers_in(clip.decode()[0]) == list(range(*span))


@pytest.mark.parametrize(("start", "end"), [(2.0, 3.0), (0.5, 0.2), (float("nan"), 1.0)])
def test_bounds_that_hold_nothing(tmp_path, start, end):
    with pytest.raises(DataError, match="a.mp4: it lasts 0.80 s"):
        open_clip(Record(key="a", video=write_video(tmp_path / "a.mp4", 20), start=start, end=end))


def test_broken_files_are_named(tmp_path):
    last = Path(write_video(tmp_path / "a.mp4", COUNT)).read_bytes()
    first = Path(write_video(tmp_path / "b.mp4", COUNT, mux={"movflags": "faststart"})).read_bytes()
    broken = {
        "empty.mp4": (b"", "is empty"),
        "text.mp4": (b"<html>not found</html>", "not a video"),
        "no-tables.mp4": (last[: len(last) // 2], "cut short"),
        "cut.mp4": (first[: len(first) * 2 // 3], "cut short"),
        "audio.mp4": (Path(write_audio(tmp_path / "c.mp4")).read_bytes(), "no video stream"),
        "playlist.mp4": (b"ffconcat version 1.0\nfile a.mp4\n", "not a video"),
    }
    for name, (content, problem) in broken.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DataError, match=f"{name}: .*{problem}"):
            VideoFrames(tmp_path / name)


def test_damage_inside_a_file_costs_only_its_gop(tmp_path):
    path = Path(write_video(tmp_path / "a.mp4", COUNT, options=B_FRAMES))
    offset, _, size, _ = VideoFrames(path).index.packets[12].tolist()
    content = path.read_bytes()
    path.write_bytes(content[:offset] + b"\xff" * size + content[offset + size :])
    assert numbers_in(VideoFrames(path).read([3, 30])) == [3, 30]
    with pytest.raises(DataError, match="a.mp4: .*damaged"):
        VideoFrames(path).read([14])


@pytest.mark.parametrize("name", ["cut.mkv", "boastful.avi"])
def test_a_file_that_overstates_its_length_gives_the_frames_that_it_has(tmp_path, caplog, name):
    content = bytearray(Path(write_video(tmp_path / name, COUNT)).read_bytes())
    if name == "cut.mkv":
        del content[len(content) * 2 // 3 :]
    else:
        struct.pack_into("<I", content, content.index(b"strh") + 40, 500)
    (tmp_path / name).write_bytes(content)
    video = VideoFrames(tmp_path / name)
    expected = list(sequential_frames(tmp_path / name))
    assert len(video) == len(expected)
    assert np.array_equal(video.read([len(video) - 1])[0], expected[-1])
    assert f"{name}: its header promises" in caplog.text


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_store_that_goes_down_is_no_fault_of_the_video(tmp_path, monkeypatch, name):
    path = write_video(tmp_path / name, COUNT)
    media = ByteRange("a", path, 0, os.path.getsize(path))

    def refuse(*where):
        raise ResourceError("the store is down")

    with monkeypatch.context() as patch:
        patch.setattr(storage, "read_bytes", refuse)
        with pytest.raises(ResourceError):
            VideoFrames(media)
    video = VideoFrames(media)
    monkeypatch.setattr(storage, "read_bytes", refuse)
    with pytest.raises(ResourceError):
        video.read([20])


def test_no_file_stays_open(tmp_path):
    paths = [write_video(tmp_path / name, 5) for name in ("a.mp4", "a.mkv")]
    before = len(os.listdir("/dev/fd"))
    for path in paths * 20:
        VideoFrames(path).read([2])
    assert len(os.listdir("/dev/fd")) <= before

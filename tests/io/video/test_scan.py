"""The index is made from headers where it can be, and must still say what a whole decode would."""

import struct
from pathlib import Path

import av
import numpy as np
import pytest

from tests.io.video.painted import numbers_in, sequential_frames, write_video
from uniloader import DataError
from uniloader.io.video import h264, scan
from uniloader.io.video.clip import VideoFrames
from uniloader.io.video.files import VideoFile, open_stream

NOISE = list(np.random.default_rng(0).integers(0, 256, (12, 96, 160, 3), np.uint8))
MANY_REFERENCES = {"x264-params": "ref=16:bframes=8:b-adapt=0:scenecut=0:weightp=2:slices=3", "qp": "10"}


@pytest.fixture
def formats_opened(monkeypatch):
    """The `known_format` of each stream that a scan opens."""
    formats = []

    def noting(video, known_format=None):
        formats.append(known_format)
        return open_stream(video, known_format=known_format)

    monkeypatch.setattr(scan, "open_stream", noting)
    return formats


def remux(source, target, shift=0, bitstream_filter="null"):
    """A copy whose first `shift` frames an edit list hides."""
    with av.open(source) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        change = av.BitStreamFilterContext(bitstream_filter, old.streams.video[0], stream)
        for packet in (changed for p in old.demux() if p.size for changed in change.filter(p)):
            packet.pts, packet.dts = (time - shift * packet.duration for time in (packet.pts, packet.dts))
            packet.stream = stream
            new.mux(packet)
    return str(target)


@pytest.mark.parametrize("cabac", [0, 1])
def test_cut_packets_give_every_frame_in_its_place(tmp_path, cabac):
    options = {**MANY_REFERENCES, "coder": str(cabac)}
    fading = [(NOISE[0] * (n / 40)).astype(np.uint8) for n in range(10, 40)]  # has weights in its headers
    with av.open(write_video(tmp_path / "a.mp4", fading + NOISE, options=options)) as container:
        decoder = container.streams.video[0].codec_context
        packets = [packet for packet in container.demux() if packet.size]
        frames, sizes = [], []
        for packet in packets:
            cut = av.Packet(h264.headers_of(bytes(packet), decoder.extradata))
            cut.pts = packet.pts
            frames += decoder.decode(cut)
            sizes.append(cut.size)
        frames += decoder.decode(None)
    assert [frame.pts for frame in frames] == sorted(packet.pts for packet in packets)
    assert sum(sizes) < sum(packet.size for packet in packets) / 4


@pytest.mark.parametrize(
    ("name", "settings", "openings"),
    [
        ("plain.mp4", {}, ["mov"]),
        ("interlaced.mp4", {"options": {"x264-params": "tff=1"}}, ["mov", None]),
        ("mpeg4.mp4", {"codec": "mpeg4", "options": {}}, ["mov", None]),
        ("plain.mkv", {}, [None]),
    ],
)
def test_a_file_is_probed_only_if_its_headers_may_not_tell(
    tmp_path, formats_opened, name, settings, openings
):
    assert len(VideoFrames(write_video(tmp_path / name, 6, **settings))) == 6
    assert formats_opened == openings


def test_a_known_format_spares_the_decode_of_the_probe(tmp_path):
    video = VideoFile.of(write_video(tmp_path / "a.mp4", 6))
    with open_stream(video, known_format="mov") as unprobed, open_stream(video) as probed:
        assert (unprobed.codec_context.pix_fmt, probed.codec_context.pix_fmt) == (None, "yuv420p")


def test_ffmpeg_logs_no_complaint_about_a_sound_file(tmp_path):
    path, level = write_video(tmp_path / "a.mp4", NOISE), av.logging.get_level()
    av.logging.set_level(av.logging.WARNING)
    try:
        with av.logging.Capture() as logs:
            VideoFrames(path)
            VideoFrames(Path(path).read_bytes())
            av.logging.log(av.logging.ERROR, "test", "end")  # shows that logs are caught
    finally:
        av.logging.set_level(level)
    assert [message for _, _, message in logs] == ["end"]


def test_frames_that_an_edit_list_hides_are_left_out(tmp_path, formats_opened):
    video = VideoFrames(remux(write_video(tmp_path / "a.mp4", 30), tmp_path / "b.mp4", shift=7))
    assert (len(video.index.packets), formats_opened) == (30, ["mov"])
    assert numbers_in(video.read(range(len(video)))) == list(range(7, 30))


def test_the_size_and_the_colours_are_the_bitstreams_where_the_container_differs(tmp_path):
    change = "h264_metadata=crop_right=16:matrix_coefficients=1:video_full_range_flag=1"
    path = Path(remux(write_video(tmp_path / "a.mp4", NOISE), tmp_path / "b.mp4", bitstream_filter=change))
    content = bytearray(path.read_bytes())
    struct.pack_into(">HH", content, content.rindex(b"avc1") + 28, 640, 480)
    path.write_bytes(content)
    video, expected = VideoFrames(path), np.stack(list(sequential_frames(path)))
    assert video.size == (96, 144)
    assert np.array_equal(video.read([0, 7]), expected[[0, 7]])


def test_a_turn_that_only_the_bitstream_tells(tmp_path):
    change = "h264_metadata=display_orientation=insert:rotate=90"
    path = remux(write_video(tmp_path / "a.mp4", NOISE), tmp_path / "b.mp4", bitstream_filter=change)
    video = VideoFrames(path)
    assert video.size == (160, 96)
    assert np.array_equal(video.read([0])[0], next(sequential_frames(path)))


@pytest.mark.parametrize("extradata", [None, b"\x01\0\0\0\xff"])
def test_a_packet_with_start_codes_or_wrong_lengths_is_left_whole(extradata):
    packet = (100).to_bytes(4) + b"\x65" * 100 + (101).to_bytes(4) + b"\x65" * 100
    assert h264.headers_of(packet, extradata) == packet


def test_cutting_does_not_mend_a_damaged_first_packet(tmp_path):
    path = Path(write_video(tmp_path / "a.mp4", NOISE))
    offset, _, size, _ = VideoFrames(path).index.packets[0].tolist()
    content = bytearray(path.read_bytes())
    slice_at = offset + 4 + struct.unpack_from(">I", content, offset)[0]  # after x264's notes
    struct.pack_into(">I", content, slice_at, size)
    path.write_bytes(content)
    with pytest.raises(DataError, match="a.mp4: .*damaged"):
        VideoFrames(path)

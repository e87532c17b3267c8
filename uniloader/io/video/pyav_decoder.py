"""Any frames of a video, exactly as a sequential decode gives them, with as little work as possible."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from uniloader.io.images.orientation import upright_pixels, upright_size
from uniloader.io.images.pixels import Interpolation, Pixels
from uniloader.io.storage.errors import bad_file
from uniloader.io.video.files import VideoFile
from uniloader.io.video.index import VideoIndex
from uniloader.io.video.packets import PacketRun, open_packets
from uniloader.utils.activity import still_alive

# Not HEVC, whose "non-reference" frames may serve higher temporal layers.
_MARK_UNREFERENCED_FRAMES = {"h264", "mpeg2video"}
_CONVERT_QUICKLY = {"yuv420p", "yuvj420p"}
_FILTERS = {"nearest": "POINT", "bilinear": "BILINEAR", "bicubic": "BICUBIC", "lanczos": "LANCZOS"}


def read_frames(
    video: VideoFile,
    index: VideoIndex,
    numbers: Sequence[int],
    size: tuple[int, int],
    interpolation: Interpolation,
    threads: int,
) -> Pixels:
    """The distinct frames `numbers`, upright, at `size`. Nothing stays open afterwards."""
    height, width = upright_size(size, index.header.orientation)
    pixels = np.empty((len(numbers), height, width, 3), np.uint8)
    frames = index.frames[np.asarray(numbers)]
    rows = {packet: row for row, packet in enumerate(frames["packet"].tolist())}
    # Where packets outnumber frames, the one after a frame's may hold its second field.
    spill = int(len(index.packets) > len(index.frames))
    wanted = {*rows, *(packet + spill for packet in rows)}
    to_rgb = _converter(width, height, interpolation, threads)
    with open_packets(video, index, threads) as (decoder, packet_run):
        # A container may flag keyframes wrongly, so frames that do not come are sought from further back.
        for steps_back in (0, 1, None):
            may_skip = steps_back == 0 and index.header.codec in _MARK_UNREFERENCED_FRAMES
            for first, last in _runs(index, frames[list(rows.values())], steps_back):
                for frame in _decode(decoder, packet_run, first, last + spill, wanted if may_skip else None):
                    if frame.pts in rows and not frame.is_corrupt:
                        pixels[rows.pop(frame.pts)] = to_rgb(frame)
            if not rows:
                return upright_pixels(pixels, index.header.orientation)
    raise bad_file(video.name, f"frame {numbers[min(rows.values())]} is damaged. Replace or remove the file.")


def _converter(
    width: int, height: int, interpolation: Interpolation, threads: int
) -> Callable[[Any], Pixels]:
    from av.video.reformatter import VideoReformatter

    scaler: Any = VideoReformatter()
    painter: Any = VideoReformatter()

    def to_rgb(frame: Any) -> Pixels:
        options = {"src_color_range": frame.color_range, "threads": threads}
        size = {"width": width, "height": height, "interpolation": _FILTERS[interpolation]}
        # FFmpeg has fast code for scaling planes and for converting them, but not for both at once.
        if frame.format.name in _CONVERT_QUICKLY and (frame.width, frame.height) != (width, height):
            frame = scaler.reformat(frame, dst_color_range=frame.color_range, **size, **options)
        return painter.reformat(frame, format="rgb24", **size, **options).to_ndarray()

    return to_rgb


def _runs(index: VideoIndex, frames: Any, steps_back: int | None) -> list[list[int]]:
    """The stretches [first, last] of packets that the frames need. With None, from the file's start."""
    starts = frames["keyframe"]
    if steps_back is None:
        starts = np.zeros_like(starts)
    elif steps_back:
        keyframes = np.unique(index.frames["keyframe"])
        starts = keyframes[(np.searchsorted(keyframes, starts) - steps_back).clip(0)]
    runs: list[list[int]] = []
    for first, last in sorted(zip(starts.tolist(), frames["packet"].tolist(), strict=True)):
        if runs and first <= runs[-1][1] + 1:
            runs[-1][1] = max(runs[-1][1], last)
        else:
            runs.append([first, last])
    return runs


def _decode(
    decoder: Any, packet_run: PacketRun, first: int, last: int, wanted: set[int] | None
) -> Iterator[Any]:
    """Frames whose `pts` is their packet's number. With `wanted`, unreferenced others are skipped."""
    for number, packet in enumerate(packet_run(first, last), first):
        packet.pts = number
        decoder.skip_frame = "DEFAULT" if wanted is None or number in wanted else "NONREF"
        yield from decoder.decode(packet)
        still_alive()
    # Draining yields the frames held back for reordering, without decoding the packets that follow.
    yield from decoder.decode(None)
    decoder.flush_buffers()

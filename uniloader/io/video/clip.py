"""A record's video as pixels that are not decoded yet."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uniloader.io.images.pixels import Interpolation, Pixels, Window
from uniloader.io.storage.errors import bad_file
from uniloader.io.video.decoding import Decoding
from uniloader.io.video.files import is_read_by_ranges
from uniloader.io.video.frames import Frames, ImageFrames, VideoFrames
from uniloader.structures import Record
from uniloader.utils.errors import ConfigError

BLANK = -1
"""In place of a frame's number: a black frame."""

TIME_SLACK = 1e-3
"""Matroska rounds timestamps to milliseconds."""

_MAX_BYTES = 2 << 30
_FEW_FRAMES = 8


class FrameWindow(NamedTuple):
    """As a record's `extra["window"]`, it says that the record is these consecutive frames of `file`."""

    file: str
    first: int
    length: int


@dataclass(frozen=True)
class Clip:
    """A `PixelSource` of the frames `chosen` from `span`, which are the record's."""

    frames: Frames
    span: range
    chosen: Sequence[int]
    orientation = 1

    @classmethod
    def of_images(cls, images: Sequence[Any]) -> "Clip":
        """The clip of all these images."""
        return cls(ImageFrames(images), range(len(images)), range(len(images)))

    @property
    def size(self) -> tuple[int, int]:
        return self.frames.size

    @property
    def times(self) -> NDArray[np.float64] | None:
        """The timestamps of the span's frames in seconds, if they are known."""
        times = self.frames.times
        return None if times is None else times[self.span.start : self.span.stop]

    def choose(self, places: Sequence[int]) -> "Clip":
        """The clip of the frames at these places in the span, which may repeat, or be `BLANK`."""
        return dataclasses.replace(self, chosen=[BLANK if at == BLANK else self.span[at] for at in places])

    def decode(self, scale: float = 1.0) -> tuple[Pixels, float, float]:
        height, width = self.size
        size = math.ceil(height * scale), math.ceil(width * scale)
        return self.decode_scaled((0, 0, width, height), size, "bilinear")

    def decode_scaled(
        self, window: Window, window_size: tuple[int, int], interpolation: Interpolation
    ) -> tuple[Pixels, float, float]:
        """Like `decode`, but where the `window` has to shrink it gets just `window_size`, ready to be cut."""
        scale_x, scale_y = window_size[1] / (window[2] - window[0]), window_size[0] / (window[3] - window[1])
        height, width = size = self.size
        if max(scale_x, scale_y) <= 1:
            size = max(1, round(height * scale_y)), max(1, round(width * scale_x))
        if len(self.chosen) * math.prod(size) * 3 > _MAX_BYTES:
            raise ConfigError(
                f"{len(self.chosen)} frames of {size[1]}×{size[0]} pixels would take more than "
                f"{_MAX_BYTES >> 30} GiB. Take fewer frames, or fewer TEST_CLIPS."
            )
        chosen = np.asarray(self.chosen)
        distinct = np.unique(chosen[chosen != BLANK])
        pixels = self.frames.read(distinct.tolist(), size, interpolation)
        if not np.array_equal(distinct, chosen):
            pixels = pixels[np.searchsorted(distinct, chosen)]
            pixels[chosen == BLANK] = 0
        return pixels, size[1] / width, size[0] / height


def window_of(record: Record) -> FrameWindow | None:
    """The `FrameWindow` of a record that is a run of consecutive frames, or else None."""
    window = record.extra.get("window")
    return window if isinstance(window, FrameWindow) else None


def open_clip(record: Record, decoding: Decoding | None = None) -> Clip:
    """Open the record's `video`. A list of frames is the clip itself: `start` and `end` bound only files."""
    if isinstance(record.video, list | tuple | np.ndarray):
        return Clip.of_images(record.video)  # type: ignore[arg-type]
    return clip_in(VideoFrames(record.video, decoding), record)


def clip_in(frames: VideoFrames, record: Record) -> Clip:
    """The part of its video file that the record is about."""
    if window := window_of(record):
        span = range(window.first, window.first + window.length)
        if span.stop > len(frames):
            raise bad_file(frames.file.name, "it has shrunk since it was indexed. Start the run again.")
    else:
        span = _between(frames, record.start, record.end)
    return Clip(frames, span, span)


def worth_reading_ahead(video: Any) -> list[Any]:
    """The parts of a record's `video` that will be read whole, whichever frames are chosen, or nearly so."""
    if isinstance(video, list | tuple):
        return list(video if len(video) <= _FEW_FRAMES else video[:1])
    return [] if is_read_by_ranges(video) else [video]


def _between(frames: VideoFrames, start: float | None, end: float | None) -> range:
    """The frames that begin in [start, end), counted from the first frame, or else the one shown then."""
    if start is None and end is None:
        return range(len(frames))
    start, end = start or 0.0, math.inf if end is None else end
    origin = frames.times[0]
    duration = frames.index.header.end - origin
    if not (start <= end and start < duration and end >= 0):
        raise bad_file(
            frames.file.name,
            f"it lasts {duration:.2f} s, and has nothing from {start} to {end} s. Fix the annotation.",
        )
    first, stop = np.searchsorted(frames.times, origin + np.array([start, end]) - TIME_SLACK).tolist()
    if first < stop:
        return range(first, stop)
    shown = max(0, int(np.searchsorted(frames.times, origin + start + TIME_SLACK)) - 1)
    return range(shown, shown + 1)

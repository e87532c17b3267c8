"""A record's video as pixels that are not decoded yet: a clip of frames from a file, or from images."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uniloader.io.images.decoding import open_image
from uniloader.io.images.media import read_ahead
from uniloader.io.images.pixels import Interpolation, Pixels, PixelSource, Size, Window, resample
from uniloader.io.storage.errors import bad_file
from uniloader.io.storage.stamps import ChangedFileError, Stamp
from uniloader.io.video.decoding import Decoding
from uniloader.io.video.files import VideoFile, is_read_by_ranges
from uniloader.io.video.index import index_of
from uniloader.structures import Record
from uniloader.structures.record import ClipTimes
from uniloader.utils.errors import ConfigError, DataError
from uniloader.utils.first_warning import warn_of_first

BLANK = -1
"""In place of a frame's number: a black frame."""

TIME_SLACK = 1e-3
"""Matroska rounds timestamps to milliseconds."""

_MAX_BYTES = 2 << 30
_END_SLACK = 1.0  # seconds; annotations round their ends up
_FEW_FRAMES = 8


class VideoFrames:
    """The frames of a path, a URL, bytes, a `MediaRef` or a `VideoFile`, each readable by its number.

    Attributes:
        size: (height, width), upright. Frames of another size than the first are resized to it.
        times: Each frame's timestamp in seconds.
    """

    def __init__(self, media: Any, decoding: Decoding | None = None) -> None:
        self.file = media if isinstance(media, VideoFile) else VideoFile.of(media)
        self.index = index_of(self.file)
        self.size, self.times = self.index.size, self.index.frames["time"]
        self._decoding = decoding or Decoding()

    def __len__(self) -> int:
        return len(self.times)

    def read(
        self, numbers: Sequence[int], size: Size | None = None, interpolation: Interpolation = "bilinear"
    ) -> Pixels:
        """Return the distinct frames `numbers` at `size`, by default the video's own."""
        return self._decoding.read(self.file, self.index, numbers, size or self.size, interpolation)


def _opened(image: Any) -> PixelSource:
    return image if hasattr(image, "orientation") else open_image(image)


class ImageFrames:
    """The frames in a list of images, each of which is what `Record.image` may hold, or a `PixelSource`.

    They are read like `VideoFrames`, but have no times.

    A cache gives its own `open_frame`, and `to_read`, which picks the images that it will have to fetch.
    """

    times = None

    def __init__(
        self,
        images: Sequence[Any],
        open_frame: Callable[[Any], PixelSource] = _opened,
        to_read: Callable[[list[Any]], list[Any]] = list,
    ) -> None:
        if not len(images):
            raise DataError("its list of frames is empty. Complete or remove the record.")
        self._images, self._open, self._to_read = images, open_frame, to_read

    def __len__(self) -> int:
        return len(self._images)

    @property
    def size(self) -> tuple[int, int]:
        """The first image's (height, width), upright."""
        return self._first.size

    def read(self, numbers: Sequence[int], size: tuple[int, int], interpolation: Interpolation) -> Pixels:
        """Return the distinct frames `numbers` at `size`."""
        pixels = np.empty((len(numbers), *size, 3), np.uint8)
        with read_ahead(self._to_read([self._images[number] for number in numbers if number])):
            for row, number in enumerate(numbers):
                image = self._open(self._images[number]) if number else self._first
                height, width = image.size
                decoded, scale_x, scale_y = image.decode(max(size[0] / height, size[1] / width))
                window = (0, 0, width * scale_x, height * scale_y)
                pixels[row] = resample(decoded, window, size, interpolation)
        return pixels

    @cached_property
    def _first(self) -> PixelSource:
        return self._open(self._images[0])


class _Window(NamedTuple):
    file: str
    first: int
    length: int


class FrameWindow(_Window):
    """As a record's `extra["window"]`, it says that the record is these consecutive frames of `file`."""

    stamp: Stamp | None = None
    """Of `file` when its frames were counted. It is no item of the tuple, which programs unpack."""


@dataclass(frozen=True)
class Clip:
    """A `PixelSource` of the frames `chosen` from `span`, which are the record's."""

    frames: VideoFrames | ImageFrames
    span: range
    chosen: Sequence[int]
    stored_fps: float | None = None
    """The rate of frames that have no times of their own."""
    chosen_fps: float | None = None
    """The rate at which the frames were chosen, if they were so."""
    orientation, is_animated = 1, False

    @classmethod
    def of_images(cls, images: Sequence[Any], **cache: Callable[[Any], Any]) -> "Clip":
        """The clip of all these images. `cache` holds further arguments of `ImageFrames`."""
        return cls(ImageFrames(images, **cache), range(len(images)), range(len(images)))

    @property
    def size(self) -> tuple[int, int]:
        return self.frames.size

    @property
    def times(self) -> NDArray[np.float64] | None:
        """The timestamps of the span's frames in seconds, if they are known."""
        if (times := self.frames.times) is not None:
            return times[self.span.start : self.span.stop]
        return np.arange(len(self.span)) / self.stored_fps if self.stored_fps else None

    def chosen_times(self) -> ClipTimes | None:
        """The times of the chosen frames, counted from the span's first, if they are known."""
        if (times := self.times) is None:
            return None
        times, chosen = times - times[0], np.asarray(self.chosen)
        own = np.where(chosen == BLANK, np.nan, times[(chosen - self.span.start).clip(0)])
        return ClipTimes(own, float(2 * times[-1] - times[-2:][0]), self.chosen_fps)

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
        if window.stamp and frames.file.stamp and window.stamp.differs(frames.file.stamp):
            raise ChangedFileError.at(frames.file.name)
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
    if duration + _END_SLACK < end < math.inf:
        warn_of_first(
            "clip end",
            f"{frames.file.name} lasts {duration:.2f} s, so its clip from {start} to {end} s ends early. "
            "Bounds are in seconds: check their unit, and that the file is whole.",
        )
    first, stop = np.searchsorted(frames.times, origin + np.array([start, end]) - TIME_SLACK).tolist()
    if first < stop:
        return range(first, stop)
    shown = max(0, int(np.searchsorted(frames.times, origin + start + TIME_SLACK)) - 1)
    return range(shown, shown + 1)

"""What a clip's frames come from: a video file, or images."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from uniloader.io.images.decoding import open_image
from uniloader.io.images.media import read_ahead
from uniloader.io.images.pixels import Interpolation, Pixels, PixelSource, Size, resample
from uniloader.io.video.decoding import Decoding
from uniloader.io.video.files import VideoFile
from uniloader.io.video.scan import index_of
from uniloader.utils.errors import DataError


class Frames(Protocol):
    """The frames of a video, any of which can be read by its number."""

    @property
    def size(self) -> tuple[int, int]:
        """(height, width), upright. Frames of another size than the first are resized to it."""

    @property
    def times(self) -> NDArray[np.float64] | None:
        """Each frame's timestamp in seconds, if known."""

    def __len__(self) -> int: ...

    def read(self, numbers: Sequence[int], size: tuple[int, int], interpolation: Interpolation) -> Pixels:
        """The distinct frames `numbers` at `size`."""


class VideoFrames:
    """The frames of a path, a URL, bytes, a `MediaRef` or a `VideoFile`."""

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
        return self._decoding.read(self.file, self.index, numbers, size or self.size, interpolation)


def _opened(image: Any) -> PixelSource:
    return image if hasattr(image, "orientation") else open_image(image)


class ImageFrames:
    """The frames in a list of images, each of which is what `Record.image` may hold, or a `PixelSource`.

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
        return self._first.size

    def read(self, numbers: Sequence[int], size: tuple[int, int], interpolation: Interpolation) -> Pixels:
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

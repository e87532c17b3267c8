"""What a video's index holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uniloader.io.images.pixels import upright_size

PACKET = np.dtype([("offset", "<i8"), ("seek_time", "<i8"), ("size", "<u4"), ("checksum", "<u4")])
"""In the order of decoding. The checksum tells where a seek has landed."""
FRAME = np.dtype([("time", "<f8"), ("packet", "<i4"), ("keyframe", "<i4")])
"""In the order of display: seconds, the packet that holds the frame, and the one to start decoding at."""


@dataclass(frozen=True)
class Header:
    """What an index says of a video as a whole."""

    stream: int
    codec: str
    height: int
    width: int
    orientation: int
    """As in EXIF."""
    end: float
    """The time at which the last frame ends."""
    bare_decoder: dict[str, Any] | None
    """What a decoder needs to be fed straight from the packets' offsets, where that works."""
    warning: str = ""


@dataclass(frozen=True)
class VideoIndex:
    """A video's header, and its tables of `PACKET` and `FRAME` rows."""

    header: Header
    packets: NDArray[Any]
    frames: NDArray[Any]

    @property
    def size(self) -> tuple[int, int]:
        """(height, width), upright."""
        return upright_size((self.header.height, self.header.width), self.header.orientation)

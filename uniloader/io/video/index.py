"""What is known of a video without decoding it. It is found once, and kept in the cache."""

import dataclasses
import functools
import hashlib
import json
import logging
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uniloader.io.images.orientation import upright_size
from uniloader.io.storage.index_cache import unwritable_index
from uniloader.io.storage.settings import cache_dir
from uniloader.utils.atomic import atomic_path

logger = logging.getLogger(__name__)

_VERSION = 1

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


def cached_video_index(identity: str, scan: Callable[[], VideoIndex]) -> VideoIndex:
    """The index of the video `identity`, which `scan()` gives if the cache has none.

    Processes that race write the same bytes, so they need no lock.
    """
    digest = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()[:32]
    path = cache_dir() / f"video-{_VERSION}" / digest[:2] / digest[2:]
    index = _load(path)
    if index is None:
        _store(path, index := scan())
    return index


@functools.lru_cache(maxsize=4096)
def warn_once(message: str) -> None:
    """Log a warning, unless this process has just logged the same."""
    logger.warning("%s", message)


def _load(path: Path) -> VideoIndex | None:
    """A line of JSON, then the two tables. They are mapped, so a long video's take no memory."""
    try:
        with open(path, "rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        header, packet_count, frame_count = json.loads(content.readline())
        packets = np.frombuffer(content, PACKET, packet_count, content.tell())
        frames = np.frombuffer(content, FRAME, frame_count, content.tell() + packets.nbytes)
        return VideoIndex(Header(**header), packets, frames)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError) as error:
        logger.warning("The index %s is damaged (%s), and will be rebuilt.", path, error)
        return None


def _store(path: Path, index: VideoIndex) -> None:
    line = json.dumps([dataclasses.asdict(index.header), len(index.packets), len(index.frames)])
    line += " " * (-(len(line) + 1) % 8) + "\n"  # aligns the tables
    try:
        with atomic_path(path) as temporary:
            temporary.write_bytes(line.encode() + index.packets.tobytes() + index.frames.tobytes())
    except OSError as error:
        raise unwritable_index(path, error) from error

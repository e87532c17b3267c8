"""What the media caches share."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from uniloader.io.caches.identity import Identities
from uniloader.io.caches.store import Store, key_of
from uniloader.io.images.decoding import open_image
from uniloader.io.images.media import each_image, remote_url
from uniloader.io.images.pixels import PixelSource
from uniloader.io.storage.concurrency import ordered_map
from uniloader.io.storage.settings import cache_dir
from uniloader.io.video.clip import Clip, clip_in
from uniloader.io.video.decoding import Decoding
from uniloader.io.video.frames import ImageFrames, VideoFrames
from uniloader.structures import Record
from uniloader.utils import paths
from uniloader.utils.errors import ConfigError

DEFAULT_MAX_GB = 100.0

_FORMAT = 1  # raise it when the files' layout changes, or the pixels that a miss makes
_IN_MEMORY = (np.ndarray, Image.Image)


def media_folder(folder: str | None = None) -> Path:
    """Where the stores of a cache with this `FOLDER` lie."""
    return (cache_dir() if folder is None else Path(paths.absolute(folder))) / "media"


class MediaCache:
    """The base of the media caches, which open images and clips through a `Store`.

    Args:
        folder: In place of `CACHE_DIR`.
        max_gb: The limit of the store's size.
        variant: What the entries depend on. Caches of one class and variant in one folder share them.
    """

    changes_pixels = False

    def __init__(self, folder: str | None, max_gb: float, variant: str = "") -> None:
        if not 0 <= max_gb < math.inf:
            raise ConfigError(f"MAX_GB is {max_gb}. Give a number of gigabytes, 0 or more.")
        if folder is not None and paths.is_url(folder):
            raise ConfigError("FOLDER is a URL. Give a folder on this machine, such as /dev/shm/uniloader.")
        name = f"{type(self).__name__}-{_FORMAT}-{key_of(variant).hex()[:12]}"
        self.store = Store(media_folder(folder) / name, int(max_gb * 1e9), variant)
        self._identities = Identities(self.store)
        nearest = next(filter(os.path.exists, [self.store.folder, *self.store.folder.parents]))
        if nearest != self.store.folder and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ConfigError(
                f"{nearest} is no folder that can be written to. Give the cache another FOLDER."
            )

    def open_picture(self, media: Any) -> PixelSource:
        """Open what `Record.image` holds. The pixels are the same whether the store has it or not."""
        if isinstance(media, _IN_MEMORY):
            return open_image(media)
        return self._open(*self._keyed(media))

    def open_clip(self, record: Record, decoding: Decoding | None = None) -> Clip:
        """Open the record's `video` through the cache, with the decoder that `decoding` names."""
        if isinstance(record.video, list | tuple | np.ndarray):
            frames = ImageFrames(record.video, self.open_picture, self.lacking)  # type: ignore[arg-type]
            return Clip(frames, range(len(frames)), range(len(frames)))
        return clip_in(self._open_video(record.video, decoding), record)

    def lacking(self, media: Sequence[Any]) -> list[Any]:
        """The remote ones among these images, or lists of them, that the store does not hold."""
        remote = [part for part in each_image(media) if remote_url(part)]
        identities = ordered_map(self._identities.without_reading, remote, threaded=len(remote) > 1)
        return [
            part
            for part, identity in zip(remote, identities, strict=True)
            if identity is None or key_of(identity) not in self.store
        ]

    def _keyed(self, media: Any) -> tuple[bytes | None, Any]:
        """The key of the media, if they can have one, and what to read them from."""
        if (identity := self._identities.without_reading(media)) is None:
            identity, media = self._identities.by_reading(media)
        return None if identity is None else key_of(identity), media

    def _open(self, key: bytes | None, media: Any) -> PixelSource:
        raise NotImplementedError

    def _open_video(self, media: Any, decoding: Decoding | None) -> VideoFrames:
        raise NotImplementedError

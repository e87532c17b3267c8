"""The forms in which a record may hold a picture or a video."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from uniloader.io import storage
from uniloader.utils import paths


def location_of(media: Any) -> str | None:
    """Where a path or a `MediaRef` points, or None for media in memory."""
    if isinstance(media, str | os.PathLike):
        return paths.absolute(media)
    return getattr(media, "location", None)


def read_media(media: Any) -> bytes:
    """The encoded bytes of a path, a URL, bytes or a `MediaRef`."""
    if isinstance(media, str | os.PathLike):
        return storage.read_bytes(os.fspath(media))
    return bytes(media) if isinstance(media, bytes | bytearray | memoryview) else media.read()


@contextmanager
def read_ahead(media: Sequence[Any]) -> Iterator[None]:
    """Announce the pictures that the block will pass to `read_media`. Local files need no head start."""
    yield

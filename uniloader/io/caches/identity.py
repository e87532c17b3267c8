"""Names for media that change whenever their content may have."""

import os
import struct
import time
from dataclasses import dataclass
from typing import Any

import xxhash

from uniloader.io import storage
from uniloader.io.caches.store import Store, key_of
from uniloader.io.images.media import ByteRange, location_of, read_media
from uniloader.io.storage.concurrency import RecentValues
from uniloader.utils import paths
from uniloader.utils.errors import DataError

_NOTE = struct.Struct("<d16s")  # when the source was asked, and a digest of its version
_BYTES = (bytes, bytearray, memoryview)


@dataclass(frozen=True, slots=True)
class Fetched:
    """A `MediaRef` whose content is at hand."""

    location: str | None
    content: Any

    def read(self) -> Any:
        return self.content


class Identities:
    """Gives media their identities: texts that change whenever their content may have.

    A local file is asked for its version at every visit. What is slow to ask is asked once per loader, and
    noted in the store, where the other workers and ranks find it. A version is always taken before the
    content is read, so new content is at worst filed under a version that is gone.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._since = store, time.time()
        self._remote: RecentValues[str | None] = RecentValues(4096)

    def without_reading(self, media: Any) -> str | None:
        """The identity of a path, a URL or a `MediaRef`, or None if only its content can tell."""
        if isinstance(media, str | os.PathLike):
            return self._of_file(os.fspath(media))
        if isinstance(media, ByteRange):
            file = self._of_file(media.file)
            return file and f"{file}\0{media.offset} {media.length} {media.is_base64}"
        if isinstance(media, _BYTES):
            return None
        if (version := getattr(media, "cache_version", None)) is not None:
            return f"{media.location}\0{version}"
        digest = self._noted(_name_of(media))
        # A new entry must be made of the very bytes that were hashed, so only a held one needs no read.
        return digest if digest and key_of(digest) in self._store else None

    def by_reading(self, media: Any) -> tuple[str | None, Fetched]:
        """Read the media, and return the hash of the content, if that is bytes, and the content."""
        asked = time.time()
        is_file = isinstance(media, str | os.PathLike)
        fetched = Fetched(os.fspath(media) if is_file else location_of(media), read_media(media))
        if not isinstance(fetched.content, _BYTES):
            return None, fetched
        digest = xxhash.xxh3_128_digest(fetched.content)
        if not is_file and not isinstance(media, (ByteRange, *_BYTES)):
            self._note(_name_of(media), asked, digest)
        return digest.hex(), fetched

    def _of_file(self, location: str) -> str | None:
        if "://" in location and paths.is_url(location):
            return self._remote.get(location, lambda: self._noted(location) or self._ask_store(location))
        return _stamped(location if location.startswith("/") else os.path.abspath(location))

    def _ask_store(self, url: str) -> str | None:
        if not self._store.takes_entries and key_of(f"note\0{url}") not in self._store:
            return None  # it is not held and cannot be added, so the request would be wasted
        asked = time.time()
        if (stamped := _stamped(url)) is None:
            return None
        self._note(url, asked, key_of(stamped))
        return key_of(stamped).hex()

    def _noted(self, name: str) -> str | None:
        if (note := self._store.get(key_of(f"note\0{name}"))) is None:
            return None
        asked, digest = _NOTE.unpack(note)
        return digest.hex() if self._since <= asked <= time.time() else None

    def _note(self, name: str, asked: float, digest: bytes) -> None:
        self._store.put(key_of(f"note\0{name}"), _NOTE.pack(asked, digest), overwrite=True)


def _name_of(reference: Any) -> str:
    return f"{type(reference).__qualname__}\0{reference.location}"


def _stamped(location: str) -> str | None:
    try:
        size, version = storage.stamp(location)
    except DataError:  # the read will say what is wrong, or succeed, as with a URL signed for GET only
        return None
    return f"{location}\0{size} {version}" if version else None

"""Media caches, which a task chooses with `CACHE`, and the store that they share."""

from uniloader.io.caches.original import OriginalCache
from uniloader.io.caches.shrinking import DecodedCache, ResizedCache

__all__ = ["DecodedCache", "OriginalCache", "ResizedCache"]

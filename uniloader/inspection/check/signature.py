"""What an image looks like, in a form that survives resizing and recompression."""

import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from uniloader.io.images.pixels import Pixels

DECODE_SIDE = 128
"""The shorter side at which pixels are fine enough for a signature."""

_HASHED_SIDE = 32
_THUMBNAIL_SIDE = 16
_LOW_FREQUENCIES = np.cos(np.pi * np.outer(np.arange(8), np.arange(_HASHED_SIDE) + 0.5) / _HASHED_SIDE)
_LEAST_CONTRAST = 2.0
_LUMA = (0.299, 0.587, 0.114)
_MOST_DIFFERENCE = 28
_MOST_RELATIVE_DIFFERENCE = 0.12
_MOST_COLOUR_DIFFERENCE = 40


class Signature(NamedTuple):
    content: bytes
    """Equal for equal pixels."""
    bits: int | None
    """A 64-bit DCT hash, which finds candidates. None for a blank image, whose bits would be noise."""
    thumbnail: Pixels
    """Settles whether a candidate is the same image."""


def signature_of(pixels: Pixels, height: float, width: float) -> Signature:
    """Of the first `height` rows and `width` columns: a JPEG decoded small ends within its last pixel."""
    pixels = np.ascontiguousarray(pixels)
    window = (0, 0, min(width, pixels.shape[1]), min(height, pixels.shape[0]))
    small = Image.fromarray(pixels).resize((_HASHED_SIDE,) * 2, Image.Resampling.BILINEAR, window)
    grey = np.asarray(small, np.float64) @ _LUMA
    spectrum = _LOW_FREQUENCIES @ grey @ _LOW_FREQUENCIES.T
    # A little above the median, so that the many zeros of a plain or symmetric image do not flicker.
    threshold = np.median(spectrum) + 0.05 * np.abs(spectrum.ravel()[1:]).mean()
    bits = int.from_bytes(np.packbits(spectrum > threshold).tobytes(), "big")
    return Signature(
        hashlib.blake2b(repr(pixels.shape).encode() + pixels.tobytes(), digest_size=16).digest(),
        bits if grey.std() >= _LEAST_CONTRAST else None,
        np.asarray(small.resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR)),
    )


def look_alike(first: Pixels, second: Pixels) -> bool:
    """Whether two thumbnails differ nowhere by much, and on the whole by little beside their contrast."""
    difference = first.astype(np.float64) - second
    brightness = difference @ _LUMA
    side = _THUMBNAIL_SIDE // 4
    colour = difference.reshape(4, side, 4, side, 3).mean(axis=(1, 3))  # coarsely, as JPEG smears it
    return bool(
        np.abs(brightness).max() <= _MOST_DIFFERENCE
        and np.sqrt(np.square(brightness).mean()) <= 1 + _MOST_RELATIVE_DIFFERENCE * (first @ _LUMA).std()
        and np.abs(colour).max() <= _MOST_COLOUR_DIFFERENCE
    )

"""Any ordinary image as upright RGB pixels."""

import io
import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from uniloader.io.images.media import location_of, read_media
from uniloader.io.images.pixels import (
    Decoded,
    Pixels,
    PixelSource,
    known_orientation,
    upright_pixels,
    upright_size,
)
from uniloader.utils.credentials import redact
from uniloader.utils.errors import DataError

logger = logging.getLogger(__name__)

MAX_PIXELS = 160_000_000
"""Above any camera's frame, yet a small file cannot ask for more than about half a gigabyte."""

# The other eighths have no SIMD code in libjpeg-turbo, and decode more slowly than the full size.
_JPEG_REDUCTIONS = (8, 4, 2, 1)
_JPEG_COLOUR_SPACES = ("YCbCr", "Gray", "RGB")
_PILLOW_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error)


def open_image(media: Any) -> PixelSource:
    """Open what `Record.image` holds: read its bytes and its header, and leave the decoding for later."""
    name = redact(location_of(media) or "the image")
    content = media if isinstance(media, np.ndarray | Image.Image) else read_media(media)
    if isinstance(content, np.ndarray):
        return Decoded(_checked_array(content, name))
    if isinstance(content, Image.Image):
        return _PillowImage(content, name)
    if (header := _plain_jpeg_header(content)) is not None:
        return _JpegImage(content, header, name)
    return _PillowImage(_open_with_pillow(content, name), name)


class _PillowImage:
    def __init__(self, image: Image.Image, name: str) -> None:
        self._image, self._name = image, name
        _refuse_if_huge((image.height, image.width), name)
        with _decode_errors(name):
            self.orientation = self._turn = _exif_orientation(image, name)
            if image.format == "TIFF":  # Pillow turns these upright by itself as it loads them
                image.load()
                self._turn = 1
        self.size = upright_size((image.height, image.width), self._turn)

    def decode(self, scale: float = 1.0) -> tuple[Pixels, float, float]:
        with _decode_errors(self._name):
            return upright_pixels(_to_rgb(self._image), self._turn), 1.0, 1.0


class _JpegImage:
    def __init__(self, content: bytes, stored_size: tuple[int, int], name: str) -> None:
        self._content, self._stored_size, self._name = content, stored_size, name
        _refuse_if_huge(stored_size, name)
        self.orientation = 1
        if _may_have_orientation(content):
            self.orientation = _exif_orientation(_open_with_pillow(content, name), name)
        self.size = upright_size(stored_size, self.orientation)

    def decode(self, scale: float = 1.0) -> tuple[Pixels, float, float]:
        reduction = next(r for r in _JPEG_REDUCTIONS if r * scale <= 1 or r == 1)
        height, width = (-(-side // reduction) for side in self._stored_size)
        if min(height, width) < 8:  # so few pixels do not tell the scales apart
            reduction, (height, width) = 1, (0, 0)
        fast = scale < 1  # what these shortcuts lose, the resize that follows would blur anyway
        try:
            pixels = simplejpeg.decode_jpeg(
                self._content, min_height=height, min_width=width, fastdct=fast, fastupsample=fast
            )
        except ValueError:
            # simplejpeg also stops at harmless oddities. Pillow tells those from real damage.
            return _PillowImage(_open_with_pillow(self._content, self._name), self._name).decode()
        if self.orientation != 1:
            # The last row and column may stand for a sliver only. Mirrored, they would shift the rest.
            rows, columns = (round(side / reduction) for side in self._stored_size)
            pixels = pixels[:rows, :columns]
        return upright_pixels(pixels, self.orientation), 1 / reduction, 1 / reduction


def _plain_jpeg_header(content: bytes) -> tuple[int, int] | None:
    if not content.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colour_space, _ = simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):  # left to Pillow, which reads it or says what is wrong
        return None
    return (height, width) if colour_space in _JPEG_COLOUR_SPACES else None


def _may_have_orientation(jpeg: bytes) -> bool:
    """Whether an APP1 segment (EXIF or XMP) may precede the scan. Most files have none, and skip Pillow."""
    position = 2
    while position + 4 <= len(jpeg) and jpeg[position] == 0xFF and jpeg[position + 1] not in (0xE1, 0xFF):
        if jpeg[position + 1] == 0xDA:
            return False
        position += 2 + int.from_bytes(jpeg[position + 2 : position + 4], "big")
    return True


def _open_with_pillow(content: bytes, name: str) -> Image.Image:
    with _decode_errors(name):
        return Image.open(io.BytesIO(content))


def _exif_orientation(image: Image.Image, name: str) -> int:
    if image.format == "PNG":  # its EXIF may follow the pixels, so damage to those shows here first
        image.load()
    try:
        return known_orientation(image.getexif().get(ExifTags.Base.Orientation))
    except _PILLOW_ERRORS as error:
        logger.warning("%s has unreadable EXIF data (%s), and is taken as upright.", name, error)
        return 1


def _to_rgb(image: Image.Image) -> Pixels:
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow's own conversion clips to white
        deep = np.asarray(image)
        grey = np.clip(np.rint(deep / 257), 0, 255).astype(np.uint8)
        if "transparency" in image.info:
            grey[deep == image.info["transparency"]] = 255
        return np.stack([grey] * 3, axis=-1)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def _checked_array(array: Any, name: str) -> Pixels:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise DataError(f"{name} is a {array.dtype} array of shape {array.shape}. Give (H, W, 3) uint8 RGB.")
    view = array.view()
    view.flags.writeable = False  # it is the dataset's: whoever wants to write makes a copy
    return view


def _refuse_if_huge(size: tuple[int, int], name: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise DataError(f"{name} has {size[1]}×{size[0]} pixels; the limit is {MAX_PIXELS:,}. Scale it down.")


@contextmanager
def _decode_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise DataError(f"{name} is empty, cut short or not an image. Replace or remove it.") from None
    except Image.DecompressionBombError:
        raise DataError(f"{name} has more pixels than the limit of {MAX_PIXELS:,}. Scale it down.") from None
    except _PILLOW_ERRORS as error:
        raise DataError(f"{name} cannot be decoded ({error}). Replace or remove it.") from error

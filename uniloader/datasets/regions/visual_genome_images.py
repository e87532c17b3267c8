"""Visual Genome's images: their list, their folders, and the HDF5 file of their pixels."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from uniloader.datasets.base import media_path, media_root
from uniloader.datasets.regions.base import BoxFrame, Size, listed_size, outside
from uniloader.io import storage
from uniloader.io.parsing.json_files import field, read_json
from uniloader.utils.errors import DataError

_OPEN_PIXEL_FILES = 4
_SWAPS_AXES = (5, 6, 7, 8)
_EXIF_ORIENTATION = 0x0112


def read_image_data(location: str) -> list[tuple[str, Size]]:
    """The id and the (height, width) of each entry of an `image_data.json`."""
    entries = read_json(location)
    if not isinstance(entries, list):
        raise DataError(f"{location}: expected a list of images. Is this Visual Genome's image_data.json?")
    images = []
    for row, entry in enumerate(entries):
        where = f"{location}, entry {row}"
        if (size := listed_size(entry, where)) is None:
            raise DataError(f'{where}: "width" or "height" is missing. Is this image_data.json?')
        images.append((str(field(entry, ("image_id", "id"), (int, str), where)), size))
    return images


class ImageFolders:
    """Finds `<id>.jpg` in `image_root`, or in the two folders that Visual Genome unpacks to."""

    def __init__(self, image_root: str | None, box_frame: BoxFrame) -> None:
        self.box_frame = box_frame
        self.root = media_root(image_root)
        halves = [media_path(self.root, name) for name in ("VG_100K", "VG_100K_2")] if self.root else []
        self._halves = [folder for folder in halves if storage.is_folder(folder)]

    def path(self, image_id: str) -> str | None:
        if not self.root:
            return None
        candidates = (media_path(folder, f"{image_id}.jpg") for folder in self._halves)
        return next(filter(storage.exists, candidates), media_path(self.root, f"{image_id}.jpg"))

    def size_for(self, image_id: str, listed: Size | None, boxes: ArrayLike) -> Size | None:
        """The `listed` size. Some are wrong, so where `boxes` do not fit it the image's header decides."""
        from PIL import Image

        if listed is None or not outside(boxes, listed).any() or (path := self.path(image_id)) is None:
            return listed
        try:
            with storage.open_binary(path) as file, Image.open(file) as image:
                turned = self.box_frame == "upright" and image.getexif().get(_EXIF_ORIENTATION) in _SWAPS_AXES
                return (image.width, image.height) if turned else (image.height, image.width)
        except (DataError, OSError, Image.DecompressionBombError):
            return listed  # the stream reports the image when it gets there


@contextmanager
def hdf5_errors(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{location}: not readable as HDF5 ({error}). Copy the file again.") from error


def read_arrays(location: str, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> dict[str, Any]:
    """Whole arrays of an HDF5 file, by name."""
    import h5py

    with storage.open_binary(location) as raw, hdf5_errors(location), h5py.File(raw, "r") as file:
        if missing := [name for name in required if name not in file]:
            raise DataError(f'{location}: there is no array "{missing[0]}". Is this the right file?')
        return {name: file[name][()] for name in (*required, *optional) if name in file}


@functools.lru_cache(maxsize=_OPEN_PIXEL_FILES)
def _pixel_array(location: str, process: int, stamp: storage.Stamp) -> Any:
    """Cached by process, as a forked worker may not share its parent's file position."""
    import h5py

    file = h5py.File(storage.open_binary(location), "r")
    if "images" not in file or file["images"].ndim != 4 or file["images"].shape[1] != 3:
        raise DataError(
            f'{location}: expected an array "images" of shape (N, 3, H, W). Is this imdb_1024.h5?'
        )
    return file["images"]


@dataclass(frozen=True)
class StoredPixels:
    """One row of `imdb_1024.h5`, as a `MediaRef` that reads to an RGB array."""

    file: str
    stamp: storage.Stamp
    row: int
    size: Size
    bgr: bool

    @property
    def location(self) -> str:
        return f"{self.file}@/images/{self.row}"

    @property
    def cache_version(self) -> str:
        return f"{self.stamp} {self.size} {self.bgr}"

    def read(self) -> NDArray[np.uint8]:
        with hdf5_errors(self.location):
            images = _pixel_array(self.file, os.getpid(), self.stamp)
            if self.row >= len(images):
                raise DataError(f"{self.location}: there are only {len(images)} images. Copy the file again.")
            planes = images[self.row, :, : self.size[0], : self.size[1]]
        return np.stack(list(planes[::-1] if self.bgr else planes), axis=-1)

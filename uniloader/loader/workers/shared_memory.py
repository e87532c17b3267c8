"""A piece of shared memory through which one parcel at a time passes from a worker to its parent."""

import dataclasses
import errno
import io
import math
import mmap
import os
import pickle
import shutil
import tempfile
from typing import Any, NamedTuple

import numpy as np
import torch

from uniloader.loader.pipeline.collate import Parcel
from uniloader.utils.errors import ResourceError

_SHARED_FOLDER = "/dev/shm"


class Contents(NamedTuple):
    """A slot holds the stacked images, if any, and then the pickle of the rest."""

    images_shape: tuple[int, ...] | None
    images_bytes: int
    total_bytes: int


def shared_folder() -> str:
    return _SHARED_FOLDER if os.access(_SHARED_FOLDER, os.W_OK) else tempfile.gettempdir()


def with_headroom(size: int) -> int:
    """What a slot reserves for a parcel of `size` bytes, so that the next, a little larger, fits too."""
    return size + size // 16


class SharedSlot:
    """A file with no name, so that jobs cannot collide on it and a killed one leaves nothing behind."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            with tempfile.TemporaryFile(dir=shared_folder()) as file:
                descriptor = os.dup(file.fileno())
        self.descriptor = descriptor
        self._memory: Any = np.empty(0, dtype=np.uint8)

    def write(self, parcel: Parcel) -> Contents:
        shape = parcel.stacked_shape if parcel.pictures else None
        images_bytes = math.prod(shape) if shape else 0
        stream = io.BytesIO()
        _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(dataclasses.replace(parcel, pictures=()))
        total = images_bytes + stream.tell()
        if total > os.fstat(self.descriptor).st_size:
            self._grow(with_headroom(total))
        memory = self._mapped(total)
        if shape:
            parcel.stack_into(memory[:images_bytes].reshape(shape))
        memory[images_bytes:total] = np.frombuffer(stream.getbuffer(), dtype=np.uint8)
        return Contents(shape, images_bytes, total)

    def read(self, contents: Contents) -> Parcel:
        """The parcel, whose `stacked` images are valid only until the slot is written again."""
        memory = self._mapped(contents.total_bytes)
        parcel = pickle.loads(memory[contents.images_bytes : contents.total_bytes])
        if contents.images_shape:
            parcel.stacked = memory[: contents.images_bytes].reshape(contents.images_shape)
        return parcel

    def empty(self) -> None:
        """Free the memory. Mappings stay usable, since a write grows the file before it touches them."""
        os.ftruncate(self.descriptor, 0)

    def close(self) -> None:
        self._memory = None
        os.close(self.descriptor)

    def _mapped(self, size: int) -> Any:
        if len(self._memory) < size:
            self._memory = np.frombuffer(mmap.mmap(self.descriptor, 0), dtype=np.uint8)
        return self._memory

    def _grow(self, size: int) -> None:
        # Reserving the pages turns a full file system into an error here, and not a bus error later.
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.descriptor, 0, size)
            else:
                os.ftruncate(self.descriptor, size)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.ENOMEM, errno.EDQUOT):
                raise
            raise ResourceError(
                f"too little shared memory: a batch needs {size:,} bytes, and {shared_folder()} has "
                f"{shutil.disk_usage(shared_folder()).free:,} free. Enlarge it (docker: --shm-size), lower "
                "DATALOADER.PREFETCH_MB, or set DATALOADER.NUM_WORKERS to 0."
            ) from error


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # torch's own pickling runs torch.save on every tensor, which is slow for many small ones.
        if type(obj) is torch.Tensor and obj.dtype != torch.bfloat16 and obj.layout == torch.strided:
            return torch.from_numpy, (obj.detach().numpy(),)
        return NotImplemented

"""From a parcel to the caller's batch: the part of its way that runs in the consuming process."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from uniloader.loader.device import move_to_device
from uniloader.loader.pipeline.collate import Parcel
from uniloader.structures import Batch, Record, Sample, Task, Transform
from uniloader.transforms.normalize import Normalize
from uniloader.utils.errors import ConfigError
from uniloader.utils.global_rng import preserved_globals, seed_globals
from uniloader.utils.keyed import hash_key, keyed_rng

_MAX_SPARE_BUFFERS = 2


def split_at_normalize(transforms: Sequence[Transform]) -> tuple[list[Transform], list[Transform]]:
    """The transforms for the workers, and those for the consuming process."""
    cut = next((i for i, t in enumerate(transforms) if isinstance(t, Normalize)), len(transforms))
    return list(transforms[:cut]), list(transforms[cut:])


class Buffers:
    """Arrays whose memory is used again once nothing refers to it. Fresh pages are slow to get."""

    def __init__(self) -> None:
        self._spare: list[Any] = []

    def take(self, shape: tuple[int, ...], dtype: type) -> Any:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        fitting = [number for number, spare in enumerate(self._spare) if size <= len(spare) <= 2 * size]
        memory = self._spare.pop(fitting[-1]) if fitting else np.empty(size, dtype=np.uint8)
        del self._spare[:-_MAX_SPARE_BUFFERS]
        # Through a memoryview, every view and tensor of the array keeps the array itself alive.
        array: Any = np.frombuffer(memory[:size].data, dtype=dtype)
        weakref.finalize(array, self._give_back, memory).atexit = False
        return array.reshape(shape)

    def _give_back(self, memory: Any) -> None:
        if len(self._spare) <= _MAX_SPARE_BUFFERS:  # one more, so that `take` can drop the stalest
            self._spare.append(memory)


class Finisher:
    """Moves a task's parcels to the device, and applies `Normalize` and what follows it."""

    def __init__(self, task: Task, transforms: Sequence[Any], device: torch.device, buffers: Buffers) -> None:
        self._normalize: Normalize | None = transforms[0] if transforms else None
        self._after = transforms[1:]
        self._task, self._device = task, device
        self._buffers = buffers
        if any(hasattr(transform, "draw") or isinstance(transform, Normalize) for transform in self._after):
            raise ConfigError("only pixel transforms may follow Normalize. Move it to the end of the list.")

    def __call__(self, parcel: Parcel) -> Batch:
        batch = parcel.batch if self._device.type == "cpu" else move_to_device(parcel.batch, self._device)
        own = batch.get("images")
        if parcel.stacked is not None:
            batch["images"] = self._copied_out(parcel.stacked)
            self._finish_each(batch["images"], parcel)
        elif self._normalize and isinstance(own, torch.Tensor) and own.dtype == torch.uint8:
            batch["images"] = self._normalize.on_device(own)
            self._finish_each(batch["images"], parcel)
        return self._task.finish(batch) if hasattr(self._task, "finish") else batch

    def _copied_out(self, stacked: Any) -> torch.Tensor:
        if self._device.type != "cpu":
            images = torch.from_numpy(stacked).to(self._device)  # blocking, as the slot is about to be reused
            return self._normalize.on_device(images) if self._normalize else images
        out = self._buffers.take(stacked.shape, np.float32 if self._normalize else np.uint8)
        if self._normalize:
            self._normalize.into(stacked, out)
        else:
            np.copyto(out, stacked)
        return torch.from_numpy(out)

    def _finish_each(self, images: torch.Tensor, parcel: Parcel) -> None:
        if self._normalize is None:
            return
        sizes = parcel.batch["image_sizes"].tolist()
        for row, (height, width) in enumerate(sizes):
            if (height, width) != images.shape[-2:]:  # padding is zero after normalising, too
                images[row, ..., height:, :] = 0
                images[row, ..., width:] = 0
        if not self._after:
            return
        with preserved_globals():
            for row, (height, width) in enumerate(sizes):
                image = images[row, ..., :height, :width]
                image.copy_(self._transformed(image, parcel.batch["keys"][row], parcel.sample_keys[row]))

    def _transformed(self, image: torch.Tensor, record_key: str, sample_key: int) -> torch.Tensor:
        key = hash_key("after Normalize", sample_key)
        seed_globals(key)
        sample, rng = Sample(record=Record(key=record_key), image=image), keyed_rng(key)
        for transform in self._after:
            sample = transform(sample, rng)
        if sample.image.shape != image.shape:
            raise ConfigError(
                "a transform after Normalize changed the image's size. Move it before Normalize."
            )
        return sample.image

"""What the pipeline does for clips: frames where no transform chooses any, and their shape in a batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from uniloader.datasets.base import spread_indices
from uniloader.io.video.clip import Clip, window_of
from uniloader.structures import Batch, Dataset, Record, Sample, Task, Transform
from uniloader.structures.wrappers import members_of
from uniloader.transforms.canvas import Canvas
from uniloader.transforms.temporal import DEFAULT_FRAMES, SampleFrames
from uniloader.utils.errors import ConfigError, DataError

MAX_WHOLE_CLIP = 128

_RECORDS_PER_PART = 8


@dataclass
class DefaultFrames:
    """Stands in for `SampleFrames` in a task that has none.

    A window keeps its frames, as does any clip of a task with `keeps_frames`. Other videos give four, and so
    do the images of a dataset that also has videos.
    """

    dataset: Dataset
    task: Task
    training: bool
    _video_frames: int | None = field(default=None, init=False)

    def look_for_videos(self, read: Callable[[int], Any]) -> None:
        """Call before choosing for an image. `read` gives a record, or anything else if it cannot."""
        if self._video_frames is None:
            self._video_frames = _frames_of_videos(self.dataset, self.task, read)

    def choose(self, canvas: Canvas, sample: Sample, rng: Generator) -> Sample:
        if canvas.source is None:
            return sample
        if not isinstance(canvas.source, Clip):
            count = self._video_frames
        elif window_of(sample.record) or getattr(self.task, "keeps_frames", False):
            count = 0
            if not window_of(sample.record) and len(canvas.source.span) > MAX_WHOLE_CLIP:
                raise ConfigError(
                    f"it has {len(canvas.source.span)} frames; at most {MAX_WHOLE_CLIP} are read unasked. "
                    "Add SampleFrames to the task's TRANSFORMS, or read windows with VideoFolder."
                )
            sample.extra["frames"] = canvas.source.chosen
        else:
            count = DEFAULT_FRAMES
        if not count:
            return sample
        sampler = SampleFrames(count)
        return (sampler if self.training else sampler.for_test()).draw(canvas, sample, rng)


def frames_per_sample(dataset: Dataset, task: Task, transforms: Sequence[Transform]) -> int:
    """The T of a task's batches, and 1 for images."""
    for transform in transforms:
        if isinstance(transform, SampleFrames):
            return transform.num_frames

    def read(index: int) -> Record | None:
        try:
            return dataset[index]
        except (DataError, OSError):  # a bad sample is reported when the stream reaches it
            return None

    return _frames_of_videos(dataset, task, read) or 1


def with_frame_masks(samples: Sequence[Sample], batch: Batch) -> list[Any]:
    """The samples' images. Where they have masks those join the batch, and several clips get an axis."""
    masks = [sample.extra.get("frame_mask") for sample in samples]
    if any(mask is None for mask in masks):
        return [sample.image for sample in samples]
    rows, images, padded = max(len(np.asarray(mask)) for mask in masks), [], []
    for sample, mask in zip(samples, map(np.asarray, masks), strict=True):
        padded.append(_padded(mask, rows))
        image = sample.image
        if image is not None and mask.ndim == 2:
            image = _padded(image.reshape(*mask.shape, *image.shape[1:]), rows)
        images.append(image)
    batch["frame_mask"] = torch.from_numpy(np.stack(padded))
    return images


def _padded(array: Any, rows: int) -> Any:
    return (
        array if len(array) == rows else np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))
    )


def _frames_of_videos(dataset: Dataset, task: Task, read: Callable[[int], Any]) -> int:
    """How many frames the dataset's videos give by default, or 0 if it seems to have none.

    The same few records are looked at everywhere, so that all ranks agree.
    """
    for record in map(read, _telling_indices(dataset)):
        if isinstance(record, Record) and record.image is None and record.video is not None:
            if window := window_of(record):
                return window.length
            is_whole = getattr(task, "keeps_frames", False) and isinstance(record.video, list | tuple)
            return len(record.video) if is_whole else DEFAULT_FRAMES
    return 0


def _telling_indices(dataset: Dataset) -> Iterator[int]:
    # Reading a user's own dataset may cost anything, so alone it is taken to hold one kind.
    if not type(dataset).__module__.startswith("uniloader."):
        return
    first = 0
    for part in members_of(dataset):
        yield from (first + index for index in spread_indices(len(part), _RECORDS_PER_PART))
        first += len(part)

"""The frames that a clip gives in a task that has no `SampleFrames`."""

from collections.abc import Iterator
from dataclasses import dataclass

from numpy.random import Generator

from uniloader.datasets.base import spread_indices
from uniloader.io.video.clip import Clip, window_of
from uniloader.loader.pipeline.read import Read
from uniloader.loader.workers.request import Skip
from uniloader.structures import Dataset, Sample
from uniloader.structures.wrappers import members_of
from uniloader.transforms.canvas import Canvas, Deferred
from uniloader.transforms.temporal import DEFAULT_FRAMES, SampleFrames
from uniloader.utils.errors import ConfigError

MAX_WHOLE_CLIP = 128

_RECORDS_PER_PART = 8


@dataclass
class DefaultFrames(Deferred):
    """Stands in for `SampleFrames` in a task that has none.

    A window keeps its frames, as does any clip of a task with `keeps_frames`. Other videos give four. In a
    dataset that also has videos, an image is repeated `video_frames` times, which the pipeline fills in.
    """

    keeps_frames: bool
    training: bool
    video_frames: int | None = None

    def draw(self, canvas: Canvas, sample: Sample, rng: Generator) -> Sample:
        if canvas.source is None:
            return sample
        if not isinstance(canvas.source, Clip):
            count = self.video_frames
        elif window_of(sample.record) or self.keeps_frames:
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


def frames_of_videos(read: Read, skip: Skip) -> int:
    """How many frames the dataset's videos give by default, or 0 if it seems to have none.

    The same few records are looked at everywhere, so that all ranks agree.
    """
    for index in _probed_indices(read.dataset.component):
        record = read.at([index], skip)[0].record
        if record is not None and record.image is None and record.video is not None:
            if window := window_of(record):
                return window.length
            is_whole = read.task.keeps_frames and isinstance(record.video, list | tuple)
            return len(record.video) if is_whole else DEFAULT_FRAMES
    return 0


def _probed_indices(dataset: Dataset) -> Iterator[int]:
    first = 0
    for part in members_of(dataset):
        yield from (first + index for index in spread_indices(len(part), _RECORDS_PER_PART))
        first += len(part)

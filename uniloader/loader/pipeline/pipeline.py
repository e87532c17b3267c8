"""The stages of one task, in their order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from uniloader.io.images.media import read_ahead
from uniloader.loader.pipeline.collate import Collate
from uniloader.loader.pipeline.frames import DefaultFrames, frames_of_videos
from uniloader.loader.pipeline.plan import Plan
from uniloader.loader.pipeline.read import Read
from uniloader.loader.pipeline.stage import Item
from uniloader.loader.workers.request import Skip

_ITEMS_AT_ONCE = 32  # whose files are in memory together


@dataclass
class Pipeline:
    """The part of a batch's way that runs in a worker. It seeds the global generators as it goes."""

    read: Read
    plan: Plan
    render: Callable[[list[Item]], list[Item]]
    encode: Callable[[list[Item]], list[Item]]
    collate: Collate

    def load(self, visits: Iterable[tuple[int, int]], skip: Skip) -> list[Item]:
        """Take each (dataset index, key of its random numbers) through all stages but `collate`.

        An item that cannot be loaded, or is in `skip`, comes back with its `fault`.
        """
        items = self.read([Item(index, key, skip.get(index)) for index, key in visits])
        records = [item.record for item in items if item.fault is None and self.read.task.uses_pixels]
        frames, has_images = self.plan.frames, any(record.image is not None for record in records)
        if isinstance(frames, DefaultFrames) and frames.video_frames is None and has_images:
            frames.video_frames = frames_of_videos(self.read, skip)
        with read_ahead(self.plan.to_read_ahead(records)):
            # Stage by stage, as a decode sweeps the CPU's caches and slows the Python code that follows it.
            for start in range(0, len(items), _ITEMS_AT_ONCE):
                self.encode(self.render(self.plan(items[start : start + _ITEMS_AT_ONCE])))
        return items

"""The stages of one task, in their order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from uniloader.io.images.media import read_ahead
from uniloader.loader.pipeline.collate import Collate
from uniloader.loader.pipeline.plan import DefaultFrames, Plan
from uniloader.loader.pipeline.read import Probe, Read
from uniloader.loader.pipeline.stage import Item
from uniloader.loader.workers.request import Skip
from uniloader.structures import Record
from uniloader.utils.interrupts import safe_point

_ITEMS_AT_ONCE = 32  # whose files are in memory together


@dataclass
class Pipeline:
    """The part of a batch's way that runs in a worker. It seeds the global generators for others' code."""

    read: Read
    plan: Plan
    render: Callable[[list[Item]], list[Item]]
    encode: Callable[[list[Item]], list[Item]]
    collate: Collate
    probe: Probe | None = field(default=None, init=False)

    def load(self, visits: Iterable[tuple[int, int]], skip: Skip) -> list[Item]:
        """Take each (dataset index, key of its random numbers) through all stages but `collate`.

        An item that cannot be loaded, or is in `skip`, comes back with its `fault`.
        """
        items = self.read([Item(index, key, skip.get(index)) for index, key in visits])
        records = [item.record for item in items if item.fault is None and self.read.task.uses_pixels]
        if self.probe is None and self._needs_probe(records):
            probe = self.read.probe(skip)
            safe_point()  # it is kept, so no interrupt may have been taken for a bad record
            self.use_probe(probe)
        if self.probe and self.probe.has_lists:
            for item in items:
                item.as_lists = True
        with read_ahead(self.plan.to_read_ahead(records)):
            # Stage by stage, as a decode sweeps the CPU's caches and slows the Python code that follows it.
            for start in range(0, len(items), _ITEMS_AT_ONCE):
                self.encode(self.render(self.plan(items[start : start + _ITEMS_AT_ONCE])))
        return items

    def use_probe(self, probe: Probe) -> None:
        """Take what a few records have told of the data, so that `load` need not read them."""
        if isinstance(self.plan.frames, DefaultFrames):
            self.plan.frames.video_frames = probe.video_frames
        self.probe = probe

    def _needs_probe(self, records: list[Record]) -> bool:
        has_images = any(record.image is not None for record in records)
        return self.read.task.takes_lists or (has_images and isinstance(self.plan.frames, DefaultFrames))

"""What the datasets of every run of consecutive frames share."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from uniloader.config import CfgNode, DataPath, configurable, plain_arguments
from uniloader.datasets.base import split_folder
from uniloader.io.index import open_index
from uniloader.io.video.clip import FrameWindow
from uniloader.structures import Record
from uniloader.utils import paths
from uniloader.utils.credentials import redact
from uniloader.utils.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

_SCHEMA = pa.schema(
    {"name": pa.string(), "count": pa.int64(), "frames": pa.list_(pa.string()), "note": pa.string()}
)
_SPLITS_OF_STAGE = {"train": ("train",), "test": ("val", "validation", "test"), None: ()}


class WindowDataset:
    """The base of the formats whose records are windows: runs of consecutive frames, numbered clip by clip.

    A subclass gives `find_clips` and `video`.

    Args:
        root: The folder of the clips.
        length: The frames in a window.
        stride: The frames from one window's start to the next one's.
        split: The sub-folder to read, or `.` for `root` itself.
    """

    @configurable
    def __init__(
        self,
        root: DataPath,
        length: int = 3,
        stride: int = 1,
        split: str | None = None,
        stage: str | None = None,
    ) -> None:
        if length < 1 or stride < 1:
            raise ConfigError(f"LENGTH is {length} and STRIDE {stride}. Give 1 or more for each.")
        self.length, self.stride = length, stride
        self.root = split_folder(root, split, _SPLITS_OF_STAGE[stage])
        self.find_clips()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """The constructor's arguments, from the options in `cfg`."""
        return plain_arguments(cls, cfg)

    def find_clips(self) -> None:
        """List `root`, and call `index_clips`."""
        raise NotImplementedError

    def video(self, clip: int, window: FrameWindow) -> Any:
        """What the record of a window holds as its `video`."""
        raise NotImplementedError

    def index_clips(
        self, kind: str, listing: Iterable[str], parse: Callable[[], Iterator[dict[str, Any]]]
    ) -> None:
        """Open the index of the clips. `parse` yields a row for each, and runs only if `listing` is new."""
        digest = hashlib.sha256("\0".join(listing).encode(errors="surrogateescape")).hexdigest()
        self.clips = open_index(kind, _SCHEMA, parse, options={"listing": digest})
        counts = self.clips.table["count"].to_numpy()
        self._ends = np.cumsum(((counts - self.length) // self.stride + 1).clip(0))
        notes = self.clips.table["note"].drop_null().to_pylist()
        for note in notes:
            logger.warning("%s", note)
        for clip in np.flatnonzero((counts > 0) & (counts < self.length)).tolist():
            place = redact(paths.join(self.root, self._name(clip)))
            logger.warning("Skipped %s, which has %d frames: LENGTH is %d.", place, counts[clip], self.length)
        if not len(self):
            advice = f"The longest has {counts.max()}: lower LENGTH." if counts.any() else notes[0]
            raise DataError(f"no clip in {redact(self.root)} has {self.length} frames. {advice}")

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, position: int) -> Record:
        position = range(len(self))[position]
        clip = int(np.searchsorted(self._ends, position, side="right"))
        first = (position - int(self._ends[clip - 1] if clip else 0)) * self.stride
        name = self._name(clip)
        window = FrameWindow(paths.join(self.root, name), first, self.length)
        return Record(
            key=f"{name}#{first}",
            source=redact(window.file),
            media_id=f"{window.file}#{first}+{self.length}",
            video=self.video(clip, window),
            extra={"window": window},
        )

    def fingerprint(self) -> str:
        """A text that changes with the clips' names and lengths, and with the windows."""
        clips = [self.clips.table[column].to_pylist() for column in ("name", "count")]
        return hashlib.sha256(repr([self.length, self.stride, *clips]).encode()).hexdigest()[:32]

    def _name(self, clip: int) -> str:
        return self.clips.table["name"][clip].as_py()

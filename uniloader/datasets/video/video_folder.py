"""Every run of consecutive frames in a folder of videos."""

import posixpath
from typing import Any

from uniloader.config import DATASETS
from uniloader.datasets.base import is_video
from uniloader.datasets.video.base import WindowDataset
from uniloader.io import storage
from uniloader.io.storage.concurrency import for_each_file
from uniloader.io.video.clip import FrameWindow
from uniloader.io.video.files import VideoFile
from uniloader.io.video.index import index_of
from uniloader.utils import paths
from uniloader.utils.credentials import redact
from uniloader.utils.errors import DataError, WrongPathError


@DATASETS.register(built_in=True)
class VideoFolder(WindowDataset):
    """One record per window of `length` frames in the videos right in `root`, keyed `a.mp4#<first frame>`.

    Files that are too short or unreadable are skipped, each with a warning.

    Args:
        stride: The frames from one window's start to the next one's.
        split: The sub-folder to read, or `.` for `root` itself. Where they exist, training reads `train` by
            default, and evaluation the first of `val`, `validation` and `test`.
    """

    def find_clips(self) -> None:
        files = [paths.join(self.root, name) for name in storage.list_files(self.root)]
        files = [file for file in files if is_video(file)]
        if not files:
            raise WrongPathError(
                f"there are no videos in {redact(self.root)}. Check ROOT, SPLIT and DATA_ROOT."
            )
        stamps = zip(files, for_each_file(storage.stamp, files), strict=True)
        listing = (f"{redact(file)} {stamp}" for file, stamp in stamps)
        self.index_clips("video-folder-1", listing, lambda: for_each_file(_row, files))

    def video(self, clip: int, window: FrameWindow) -> str:
        return window.file


def _row(file: str) -> dict[str, Any]:
    name = posixpath.basename(file)
    try:
        index = index_of(VideoFile.of(file), warn=False)
    except DataError as error:
        return {"name": name, "count": 0, "note": f"Skipped {error}"}
    note = f"{redact(file)}: {index.header.warning}" if index.header.warning else None
    return {"name": name, "count": len(index.frames), "note": note}

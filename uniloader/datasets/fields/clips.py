"""Bounds that refer to the film from which a clip was cut, as those of MSR-VTT and video2dataset do."""

from collections.abc import Callable

from uniloader.datasets.base import IndexedDataset, spread_indices
from uniloader.datasets.fields.mapping import Fields
from uniloader.io.video.files import VideoFile
from uniloader.io.video.index import index_of
from uniloader.structures import Record
from uniloader.utils.errors import DataError
from uniloader.utils.notes import note

_ROWS_TRIED, _ENOUGH_VIDEOS = 16, 2
_SLACK_SECONDS = 1.0


def are_cut_already(dataset: IndexedDataset, fields: Fields) -> bool:
    """Whether the videos are the clips themselves, so that bounds found by their usual names do not apply.

    Such a video lasts as long as its clip, and so ends before the clip does. Mostly one header settles it.
    """

    def read(position: int) -> Record | None:
        return dataset.record(row) if (row := dataset.index[position])["fields"] else None

    return are_cut_among(read, len(dataset), fields)


def are_cut_among(read: Callable[[int], Record | None], size: int, fields: Fields | None = None) -> bool:
    """As `are_cut_already`, of `size` records that `read` gives. It may leave out those with no bounds."""
    if fields and fields.given.keys() & {"start", "end"}:
        return False
    advice = (
        " To apply the bounds anyway, name their columns as FIELDS.start and FIELDS.end." if fields else ""
    )
    agreeing, is_certain = 0, False
    for position in spread_indices(size, _ROWS_TRIED):
        try:
            if (record := read(position)) is None:
                continue
            if not record.video or isinstance(record.video, list) or not record.start or not record.end:
                continue
            index = index_of(VideoFile.of(record.video))
        except DataError:  # a bad sample, which is reported when the stream reaches it
            continue
        duration = index.header.end - index.frames["time"][0]
        if abs(duration - (record.end - record.start)) > _SLACK_SECONDS:
            if record.end <= duration + _SLACK_SECONDS:
                return False
            continue  # neither the clip nor its film, such as a download that broke off
        agreeing += record.end > duration + _SLACK_SECONDS
        if is_certain := record.start >= duration or agreeing == _ENOUGH_VIDEOS:
            note(
                f"reads whole videos, as they are cut already: that of {record.key} lasts {duration:.1f} s, "
                f"and its clip is from {record.start:g} to {record.end:g} s.{advice}"
            )
            break
    return is_certain

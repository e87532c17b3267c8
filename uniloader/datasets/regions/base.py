"""What the formats with boxes share: their index columns, clipping, and the report of faults."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from uniloader.datasets.base import IndexedDataset
from uniloader.io.parsing.json_files import field
from uniloader.utils.errors import DataError, printable

logger = logging.getLogger(__name__)

BoxFrame = Literal["upright", "stored"]
Size = tuple[int, int]

BACKGROUND = "__background__"

COLUMNS = {
    "key": pa.string(),
    "height": pa.int32(),
    "width": pa.int32(),
    "boxes": pa.list_(pa.float32()),
    "problems": pa.list_(pa.string()),
}

_ROUNDING = 2.0  # pixels by which whole-number and 1-based conventions make a sound box stick out
_PROBLEMS_LOGGED = 5
_VALUES_PER_BATCH = 1 << 17


class RegionDataset(IndexedDataset):
    """A format whose index has the `COLUMNS`. Faults are kept there, so every run reports them."""

    def problems(self) -> Iterator[str]:
        """Each fault that reading worked around, with its file and ids."""
        for chunk in self.index.table["problems"].chunks:
            yield from chunk.flatten().to_pylist()

    def log_problems(self) -> None:
        count = pc.sum(pc.list_value_length(self.index.table["problems"])).as_py()
        if count:
            first = "\n  ".join(itertools.islice(self.problems(), _PROBLEMS_LOGGED))
            rest = f"\n  The dataset's problems() lists all {count}." if count > _PROBLEMS_LOGGED else ""
            logger.warning("Faults in the annotations (%d):\n  %s%s", count, printable(first), rest)


def common_fields(row: dict[str, Any], **extra: Any) -> dict[str, Any]:
    """The fields of a record that the `COLUMNS` give."""
    return {
        "key": row["key"],
        "size": (row["height"], row["width"]) if row["height"] and row["width"] else None,
        "boxes": np.array(row["boxes"], np.float32).reshape(-1, 4),
        "extra": {**extra, "problems": row["problems"]} if row["problems"] else extra,
    }


def box_columns(boxes: ArrayLike, size: Size | None, ids: Sequence[Any], where: str) -> dict[str, Any]:
    """The `COLUMNS` but for the key. The xyxy `boxes`, which have these `ids`, are clipped to `size`."""
    given = np.asarray(boxes, np.float64).reshape(-1, 4)
    if not (finite := np.isfinite(given).all(axis=1)).all():
        raise DataError(f"{where}: box {ids[int(np.argmin(finite))]} has a value that is no number. Fix it.")
    clipped = _clip(given, size)
    inverted = (given[:, 2] < given[:, 0]) | (given[:, 3] < given[:, 1])
    clipped[:, 2:] = np.maximum(clipped[:, 2:], clipped[:, :2])
    image = f"its {size[1]}x{size[0]} image" if size else "its image"
    problems = [
        f"{where}: box {ids[i]} at ({', '.join(f'{value:g}' for value in given[i])}) "
        f"{'has a negative size' if inverted[i] else f'reaches outside {image}'}, and was clipped."
        for i in np.flatnonzero(inverted | outside(given, size)).tolist()
    ]
    height, width = size or (0, 0)
    return {"height": height, "width": width, "boxes": clipped.ravel().tolist(), "problems": problems}


def outside(boxes: ArrayLike, size: Size | None) -> NDArray[np.bool_]:
    """Which boxes leave the image by more than rounding explains."""
    given = np.asarray(boxes, np.float64).reshape(-1, 4)
    return np.asarray((np.abs(given - _clip(given, size)) > _ROUNDING).any(axis=1))


def _clip(boxes: NDArray[np.float64], size: Size | None) -> NDArray[np.float64]:
    return np.clip(boxes, 0, (size[1], size[0]) * 2 if size else np.inf)


def listed_size(entry: Any, where: str) -> Size | None:
    """An entry's "height" and "width". Some tools write 0 for a size that they do not know."""
    height, width = (field(entry, side, (int, float), where, 0) for side in ("height", "width"))
    if not (0 <= height < 2**31 and 0 <= width < 2**31):
        raise DataError(f"{where}: {width}x{height} is no image's size. Fix the entry.")
    return (int(height), int(width)) if min(height, width) >= 1 else None


def four_numbers(box: Any, where: str) -> list[float]:
    if not isinstance(box, list) or len(box) != 4 or not all(type(value) in (int, float) for value in box):
        raise DataError(f"{where}: a box should be four numbers, not {box!r:.60}. Fix the entry.")
    return box


def small_batches(
    rows: Iterable[dict[str, Any]], schema: pa.Schema, location: str
) -> Iterator[pa.RecordBatch]:
    """The `rows` of a file in batches that take little memory, however many boxes each row has."""
    waiting, values, keys = [], 0, []
    for row in itertools.chain(rows, [None]):
        if row is not None:
            waiting.append(row)
            values += sum(len(value) if isinstance(value, list) else 1 for value in row.values())
        if waiting and (row is None or values >= _VALUES_PER_BATCH):
            batch = pa.RecordBatch.from_pylist(waiting, schema=schema)
            keys.append(batch["key"])
            yield batch
            waiting, values = [], 0
    if not keys:
        raise DataError(f"{location}: it gives no record. Check the file, and the dataset's options.")
    ordered = pa.concat_arrays(keys).sort()
    if len(repeated := ordered[1:].filter(pc.equal(ordered[1:], ordered[:-1]))):
        raise DataError(f"{location}: two entries have the id {repeated[0]}. Merge them, or rename one.")

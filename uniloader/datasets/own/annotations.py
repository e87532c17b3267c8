"""The `annotations` of detectron2's dicts, read as `CocoInstances` reads those of a file."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uniloader.datasets.regions.base import Size, box_columns, common_fields
from uniloader.datasets.regions.coco_boxes import BoxReader
from uniloader.utils.errors import DataError

_MODES = ("XYXY_ABS", "XYWH_ABS", "XYXY_REL", "XYWH_REL", "XYWHA_ABS")  # BoxMode, by value
_MAPPING = (dict, Mapping)  # the first is quick to test for
_USED = frozenset({"bbox", "bbox_mode", "category_id", "id", "iscrowd"})


def read_annotations(
    annotations: Any, size: Size | None, where: str
) -> tuple[Any, list[Any] | None, dict[str, Any]]:
    """Return an image's xyxy boxes, their `category_id`s as given, and its record's `extra`.

    The first two are None where no annotation has them.
    """
    if not isinstance(annotations, list | tuple) or not all(isinstance(a, _MAPPING) for a in annotations):
        raise DataError(
            f'{where}: "annotations" is {annotations!r:.60}. Give a list with a dict for each object.'
        )
    ids = [str(entry.get("id", number)) for number, entry in enumerate(annotations)]
    extra: dict[str, Any] = {
        "annotation_ids": ids,
        "is_crowd": [bool(entry.get("iscrowd")) for entry in annotations],
    }
    if any(rest := [{key: entry[key] for key in entry if key not in _USED} for entry in annotations]):
        extra["annotations"] = rest
    categories = _each(annotations, "category_id", where)
    if _each(annotations, "bbox", where) is None:
        return None, categories, extra
    corners = [_corners(entry, size, f"{where}, box {ids[n]}") for n, entry in enumerate(annotations)]
    height, width = size or (sys.float_info.max,) * 2
    # Most need no clipping, which would take most of the time that a long list costs at each start.
    if all(0 <= x <= right <= width and 0 <= y <= bottom <= height for x, y, right, bottom in corners):
        return np.array(corners, np.float32).reshape(-1, 4), categories, extra
    fields = common_fields({"key": "", **box_columns(corners, size, ids, where)}, **extra)
    return fields["boxes"], categories, fields["extra"]


def _each(annotations: Sequence[Mapping[str, Any]], key: str, where: str) -> list[Any] | None:
    values = [entry[key] for entry in annotations if entry.get(key) is not None]
    if 0 < len(values) < len(annotations):
        raise DataError(f'{where}: only some of its annotations have a "{key}". Give it to all of them.')
    return values if len(values) == len(annotations) else None


def _corners(entry: Mapping[str, Any], size: Size | None, where: str) -> Sequence[float]:
    mode = _mode(entry.get("bbox_mode"), where)
    count = 5 if mode == "XYWHA_ABS" else 4
    try:
        box = np.asarray(entry["bbox"], np.float64).reshape(count)
    except (TypeError, ValueError):
        raise DataError(
            f'{where}: a "bbox" in {mode} is {count} numbers, not {entry["bbox"]!r:.60}. Fix it, or its mode.'
        ) from None
    if count == 5:
        return BoxReader(where, "cxcywh_degrees").read({"bbox": box.tolist()}, where)
    if mode.endswith("_REL"):
        if size is None:
            raise DataError(f'{where}: in {mode}, its dict needs a "height" and a "width". Add them.')
        box = box * (size[::-1] * 2)
    x, y, right, bottom = box.tolist()
    return (x, y, right, bottom) if mode.startswith("XYXY") else (x, y, x + right, y + bottom)


def _mode(given: Any, where: str) -> str:
    if isinstance(given, int | np.integer) and 0 <= given < len(_MODES):
        return _MODES[given]
    name = str(given).rpartition(".")[2].upper()  # also of the plain Enum that BoxMode once was
    if name not in _MODES:
        raise DataError(
            f'{where}: its "bbox_mode" is {given!r}. Give a BoxMode, such as 0 (XYXY_ABS) or 1 (XYWH_ABS).'
        )
    return name

"""COCO's caption files."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from uniloader.config import DATASETS, DataPath, configurable
from uniloader.datasets.base import IndexedDataset, media_path, media_root
from uniloader.io.index import open_index
from uniloader.io.json_files import field, read_json
from uniloader.structures import Record
from uniloader.utils import paths
from uniloader.utils.errors import DataError

_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "name": pa.string(),
        "captions": pa.list_(pa.string()),
        "height": pa.int32(),
        "width": pa.int32(),
    }
)


@DATASETS.register()
class CocoCaptions(IndexedDataset):
    """One record per captioned image, in the order of the annotation ids.

    Without `image_root` the records are text only.
    """

    @configurable
    def __init__(self, annotations: DataPath, image_root: DataPath | None = None) -> None:
        self.annotations = paths.absolute(annotations)
        self.index = open_index("coco-captions-1", _SCHEMA, self._parse, sources=[self.annotations])
        self.image_root = media_root(image_root)

    def record(self, row: dict[str, Any]) -> Record:
        return Record(
            key=row["key"],
            source=f"{self.annotations}, image {row['key']}",
            image=media_path(self.image_root, row["name"]) if self.image_root else None,
            captions=row["captions"],
            size=(row["height"], row["width"]) if row["height"] and row["width"] else None,
        )

    def _parse(self) -> Iterator[dict[str, Any]]:
        document = read_json(self.annotations)
        images = {}
        for row, image in enumerate(field(document, "images", list, self.annotations)):
            where = f"{self.annotations}, images[{row}]"
            folder = field(image, "file_path", str, where, "")
            images[str(field(image, "id", (int, str), where))] = {
                "name": paths.join(folder, field(image, ("file_name", "filename"), str, where)),
                "height": int(field(image, "height", (int, float), where, 0)),
                "width": int(field(image, "width", (int, float), where, 0)),
            }
        for key, captions in read_captions(document, self.annotations).items():
            if key not in images:
                raise DataError(
                    f'{self.annotations}: a caption has the image_id {key}, which is not among the "images". '
                    "Add the image, or remove the caption."
                )
            yield {"key": key, "captions": captions, **images[key]}


def read_captions(document: Any, location: str) -> dict[str, list[str]]:
    """The captions of a COCO-style document by image id, in the order of the annotation ids."""
    entries = []
    for row, annotation in enumerate(field(document, "annotations", list, location)):
        where = f"{location}, annotations[{row}]"
        order = field(annotation, "id", (int, str), where, row)
        image_id = field(annotation, "image_id", (int, str), where)
        entries.append(
            ((isinstance(order, str), order), str(image_id), field(annotation, "caption", str, where))
        )
    captions: dict[str, list[str]] = {}
    for _, image_id, caption in sorted(entries, key=lambda entry: entry[0]):
        captions.setdefault(image_id, []).append(caption)
    return captions

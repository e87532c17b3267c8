"""Karpathy's splits of COCO and Flickr, in their original form and as BLIP's flat lists."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from uniloader.config import DATASETS, DataPath, configurable
from uniloader.datasets.base import stem
from uniloader.datasets.captions.base import CaptionDataset
from uniloader.io.parsing.json_files import field, id_field, read_json, texts_field
from uniloader.utils import paths
from uniloader.utils.errors import DataError

_SPLIT_OF_STAGE = {"train": "train", "test": "val", None: "all"}
_COCO_STEM = re.compile(r"COCO_.*_0*(\d+)")


@DATASETS.register(built_in=True)
class KarpathyCaptions(CaptionDataset):
    """`dataset_coco.json` and its kin, or a list of `{image, caption}`. One record per image.

    The key is the COCO id where there is one, and otherwise the file's stem.

    Args:
        split: `train` includes `restval`. The default is `train` in training and `val` in evaluation.
            A flat list holds one split, and is always read whole.
    """

    kind = "karpathy-captions-1"

    @configurable
    def __init__(
        self,
        annotations: DataPath,
        image_root: DataPath | None = None,
        split: Literal["train", "restval", "val", "test", "all"] | None = None,
        replace: dict[str, str] | None = None,
        add_full_stop: bool = False,
        stage: str | None = None,
    ) -> None:
        self.split = split or _SPLIT_OF_STAGE[stage]
        self.parse_options = {"split": self.split}
        super().__init__(annotations, image_root, replace, add_full_stop)

    def parse(self) -> Iterator[dict[str, Any]]:
        document = read_json(self.annotations)
        entries = self._flat_entries if isinstance(document, list) else self._split_entries
        rows: dict[str, dict[str, Any]] = {}
        keys = set()
        for key, name, captions in entries(document):
            if name not in rows:
                rows[name] = {"key": name if key in keys else key, "name": name, "captions": []}
                keys.add(key)
            rows[name]["captions"] += captions
        yield from rows.values()

    def _flat_entries(self, document: list[Any]) -> Iterator[tuple[str, str, list[str]]]:
        for row, entry in enumerate(document):
            where = f"{self.annotations}, entry {row}"
            name = field(entry, ("image", "video"), str, where)
            yield _key_of(name), name, texts_field(entry, "caption", where)

    def _split_entries(self, document: Any) -> Iterator[tuple[str, str, list[str]]]:
        wanted = {"train", "restval"} if self.split == "train" else {self.split}
        present = set()
        for row, image in enumerate(field(document, "images", list, self.annotations)):
            where = f"{self.annotations}, images[{row}]"
            present.add(split := field(image, "split", str, where))
            if split in wanted or self.split == "all":
                folder = field(image, "filepath", str, where, "")
                name = paths.join(folder, field(image, "filename", str, where))
                captions = [field(text, "raw", str, where) for text in field(image, "sentences", list, where)]
                yield id_field(image, "cocoid", where, _key_of(name)), name, captions
        if self.split != "all" and not present & wanted:
            raise DataError(
                f"{self.annotations}: no image is in the split {self.split}. "
                f"Set SPLIT to one of {sorted({*present, 'all'})}."
            )


def _key_of(name: str) -> str:
    coco = _COCO_STEM.fullmatch(stem(name))
    return coco[1] if coco else stem(name)

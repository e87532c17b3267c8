"""SBU's map from file names to captions."""

from collections.abc import Iterator
from typing import Any

from uniloader.config import DATASETS
from uniloader.datasets.captions.base import CaptionDataset
from uniloader.io.parsing.json_files import field, read_json
from uniloader.utils.errors import DataError


@DATASETS.register(built_in=True)
class SbuCaptions(CaptionDataset):
    """One JSON object of `{file name: caption}`. A record's key is the file name."""

    kind = "sbu-captions-1"

    def parse(self) -> Iterator[dict[str, Any]]:
        document = read_json(self.annotations)
        if not isinstance(document, dict):
            raise DataError(
                f"{self.annotations}: expected one JSON object that maps file names to captions. "
                "For a list of {image, caption}, use KarpathyCaptions."
            )
        for name, value in document.items():
            caption = field({"caption": value}, "caption", str, f"{self.annotations}, {name}")
            yield {"key": name, "name": name, "captions": [caption]}

"""Several datasets read as one."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence

from uniloader.datasets.base import fingerprint_of, metadata_of
from uniloader.structures import Dataset, Metadata, Record
from uniloader.utils.errors import ConfigError


class ConcatDataset:
    """The records of `parts`, one dataset after another."""

    def __init__(self, parts: Sequence[Dataset]) -> None:
        self.parts = list(parts)
        self.starts = [0, *itertools.accumulate(len(part) for part in parts)]
        self.metadata = _common_metadata([metadata_of(part) for part in parts])

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Record:
        part, local_index = self.locate(index)
        return part[local_index]

    def locate(self, index: int) -> tuple[Dataset, int]:
        index = range(len(self))[index]
        part = bisect.bisect_right(self.starts, index) - 1
        return self.parts[part], index - self.starts[part]

    def fingerprint(self) -> str:
        return "+".join(fingerprint_of(part) for part in self.parts)


def _common_metadata(parts: list[Metadata]) -> Metadata:
    for names in ("class_names", "predicate_names"):
        if len({tuple(getattr(part, names)) for part in parts} - {()}) > 1:
            raise ConfigError(
                f"these datasets have different {names}, so their ids cannot be mixed. "
                "Give them one vocabulary, or a task each."
            )
    richest = max(parts, key=lambda part: len(part.class_names) + len(part.predicate_names))
    if any(part.reference_file != richest.reference_file for part in parts):
        return dataclasses.replace(richest, reference_file=None)
    return richest

"""What the built-in datasets share, and what the loader asks of any dataset."""

from typing import Any

from uniloader.config import CfgNode, plain_arguments
from uniloader.io import storage
from uniloader.io.index import Index
from uniloader.structures import Dataset, Metadata, Record
from uniloader.utils import paths
from uniloader.utils.errors import DataError
from uniloader.utils.keyed import hash_key

_FINGERPRINT_KEYS = 8
_NO_METADATA = Metadata()


class IndexedDataset:
    """A format whose annotations lie in an `Index`. A subclass opens `index` and gives `record`."""

    index: Index
    metadata = _NO_METADATA

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return plain_arguments(cls, cfg)

    def record(self, row: dict[str, Any]) -> Record:
        """The record of one row of the index. It reads no media."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Record:
        return self.record(self.index[position])

    def fingerprint(self) -> str:
        # The keys tell apart the splits and subsets of one file.
        return f"{self.index.digest}-{_sampled_fingerprint(self)}"


def media_root(folder: str | None) -> str:
    """The checked folder that a format's media names are relative to, or "" for none."""
    if not folder:
        return ""
    if not storage.is_folder(folder := paths.absolute(folder)):
        raise DataError(f"there is no folder {folder}. Check the path, and DATA_ROOT.")
    return folder


def media_path(root: str, name: str) -> str:
    """The location of the file that annotations call `name`, perhaps with Windows' backslashes."""
    return paths.join(root, name.replace("\\", "/"))


def metadata_of(dataset: Dataset) -> Metadata:
    return getattr(dataset, "metadata", None) or _NO_METADATA


def locate(dataset: Dataset, index: int) -> tuple[Dataset, int]:
    """The dataset that really holds a record, behind wrappers (which have `locate`), and its index there."""
    while hasattr(dataset, "locate"):
        dataset, index = dataset.locate(index)
    return dataset, index


def fingerprint_of(dataset: Dataset) -> str:
    """A text that changes with the dataset's content. Loader states hold it, so keep it stable."""
    own = getattr(dataset, "fingerprint", None)
    return str(own()) if own else _sampled_fingerprint(dataset)


def spread_indices(size: int, count: int) -> list[int]:
    """Up to `count` indices, evenly spread from the first to the last."""
    return sorted({i * (size - 1) // (count - 1) for i in range(count)}) if size else []


def _sampled_fingerprint(dataset: Dataset) -> str:
    keys = []
    for index in spread_indices(len(dataset), _FINGERPRINT_KEYS):
        try:
            keys.append(dataset[index].key)
        except (DataError, OSError):  # a bad sample is reported when the stream reaches it
            keys.append("")
    return f"{len(dataset)}-{hash_key(*keys):016x}"

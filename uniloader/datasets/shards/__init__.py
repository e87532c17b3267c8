"""Formats that keep their images inside large files."""

from uniloader.datasets.shards.base import ShardedDataset
from uniloader.datasets.shards.groups import GroupedDataset

__all__ = ["GroupedDataset", "ShardedDataset"]

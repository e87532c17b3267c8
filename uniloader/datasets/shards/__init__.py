"""Formats that keep their images inside large files."""

from uniloader.datasets.shards.base import GroupedDataset, ShardedDataset

__all__ = ["GroupedDataset", "ShardedDataset"]

"""Formats with boxes: detection, scene graphs, referring expressions and questions."""

from uniloader.datasets.regions.base import RegionDataset

__all__ = ["RegionDataset"]

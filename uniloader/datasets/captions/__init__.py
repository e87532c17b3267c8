"""Formats that pair images or videos with text."""

from uniloader.datasets.captions.base import CaptionDataset

__all__ = ["CaptionDataset"]

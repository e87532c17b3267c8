"""TSV files with base64 media, as LAVENDER and its relatives write them."""

from uniloader.datasets.tsv.lavender import TsvDataset

__all__ = ["TsvDataset"]

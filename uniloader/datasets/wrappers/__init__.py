"""Datasets that are made of other datasets."""

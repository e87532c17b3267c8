"""Datasets that give only some of the records of another."""

"""Drawn data, and a first run on it."""

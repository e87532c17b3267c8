"""Ranks, keyed random numbers and errors."""

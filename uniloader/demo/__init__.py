"""Drawn scenes of coloured shapes, in real formats, on which all four tasks can be learnt in minutes."""

from uniloader.demo.files import write_demo

__all__ = ["write_demo"]

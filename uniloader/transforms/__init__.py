"""What happens to a sample on its way to the batch."""

from uniloader.transforms.choice import RandomChoice
from uniloader.transforms.geometry import (
    CenterCrop,
    PadResize,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
    ResizeShortestEdge,
)
from uniloader.transforms.libraries import ImageNetRecipe
from uniloader.transforms.normalize import Normalize
from uniloader.transforms.temporal import SampleFrames
from uniloader.transforms.text import JoinText, Paragraph, RandomSwapText, TextTransform

__all__ = [
    "CenterCrop",
    "ImageNetRecipe",
    "JoinText",
    "Normalize",
    "PadResize",
    "Paragraph",
    "RandomChoice",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "RandomSwapText",
    "Resize",
    "ResizeShortestEdge",
    "SampleFrames",
    "TextTransform",
]

"""What the tasks on boxes share."""

from typing import Any

import numpy as np
import torch

from uniloader.structures import Sample


def as_target(**arrays: Any) -> dict[str, torch.Tensor]:
    """Return copies, as tensors, of the arrays that are not None."""
    return {name: torch.from_numpy(np.array(array)) for name, array in arrays.items() if array is not None}


def to_original(sample: Sample) -> list[float]:
    """Return (scale x, scale y, offset x, offset y), which map `sample.image` back to the original.

    An original pixel is the pixel × scale + offset.
    """
    if sample.image is None or sample.window is None:
        return [1.0, 1.0, 0.0, 0.0]
    left, top, right, bottom = sample.window
    height, width = sample.image.shape[-3:-1]
    return [(right - left) / width, (bottom - top) / height, left, top]

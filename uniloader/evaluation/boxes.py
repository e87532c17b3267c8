"""What the metrics on boxes share."""

import numpy as np
from numpy.typing import NDArray

Boxes = NDArray[np.float64]


def in_original_pixels(boxes: Boxes, to_original: NDArray[np.float64]) -> Boxes:
    """Map (N, 4) boxes from a batch's `images` to the original, by their image's row of `to_original`."""
    corners = boxes.reshape(-1, 2, 2) * to_original[:2] + to_original[2:]
    return np.sort(corners, axis=1).reshape(-1, 4)  # a flip swaps the corners


def box_iou(first: Boxes, second: Boxes, inclusive: bool = False) -> NDArray[np.float64]:
    """Return the IoU of boxes that broadcast against each other. An `inclusive` width is x2 − x1 + 1."""

    def area(corner: Boxes, opposite: Boxes) -> NDArray[np.float64]:
        return (opposite - corner + inclusive).clip(0).prod(-1)

    shared = area(np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:]))
    union = area(first[..., :2], first[..., 2:]) + area(second[..., :2], second[..., 2:]) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)

"""What the image encoder returns."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class ImageFeatures(NamedTuple):
    """One feature map per image or clip, padded right and bottom."""

    maps: Tensor
    """(B, C, h, w)."""
    grids: Tensor
    """(B, 2): each map's rows and columns before padding."""
    scales: Tensor
    """(B, 2): cells per pixel, down and across."""

    @property
    def tokens(self) -> Tensor:
        """(B, h × w, C): the cells, row by row."""
        return self.maps.flatten(2).transpose(1, 2)

    @property
    def positions(self) -> Tensor:
        """(B, h × w, 2): the y and x of each token's centre, from 0 to 1 within its image."""
        rows, columns = (torch.arange(side, device=self.maps.device) for side in self.maps.shape[-2:])
        return (torch.cartesian_prod(rows, columns) + 0.5) / self.grids[:, None]

    @property
    def mask(self) -> Tensor:
        """(B, h × w): false for the tokens that are padding."""
        return (self.positions < 1).all(-1)

    def pooled(self) -> Tensor:
        """(B, C): the mean over each image."""
        return masked_mean(self.tokens, self.mask)

    def regions(self, boxes: Sequence[Tensor], size: int) -> Tensor:
        """(all boxes, C, size, size): RoIAlign on each image's xyxy `boxes`, in the batch's pixels."""
        from torchvision.ops import roi_align

        # One image at a time, so that a box at the edge does not sample the padding.
        return torch.cat(
            [
                roi_align(
                    cells[None, :, :rows, :columns].float(),
                    [own.float() * scale.flip(0).repeat(2).float()],
                    size,
                    aligned=True,
                )
                for cells, (rows, columns), scale, own in zip(
                    self.maps, self.grids.tolist(), self.scales, boxes, strict=True
                )
            ]
        )


def masked_mean(tokens: Tensor, mask: Tensor) -> Tensor:
    """The mean of (B, N, C) `tokens` where the (B, N) `mask` is set."""
    weights = mask[..., None].to(tokens.dtype)
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1)

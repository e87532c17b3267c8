"""Encoding batches that have a `frame_mask`: padded clips, and several clips per video."""

from collections.abc import Callable

import torch
from torch import Tensor

from uniloader.modeling.image_features import ImageFeatures
from uniloader.structures import Batch


def encode_clips(encode: Callable[[Tensor, Tensor | None], ImageFeatures], batch: Batch) -> ImageFeatures:
    """One feature map per sample: the mean over its clips, in which padding repeats the last real frame."""
    images, sizes, mask = batch["images"], batch.get("image_sizes"), batch.get("frame_mask")
    if mask is None:
        return encode(images, sizes)
    if mask.ndim == 2:
        images, mask = images[:, None], mask[:, None]
    rows = torch.arange(len(images), device=images.device)[:, None]
    last_real = (mask * torch.arange(mask.shape[-1], device=mask.device)).cummax(-1).values
    is_real = mask.any(-1)
    weights = (is_real / is_real.sum(1, keepdim=True))[..., None, None, None]
    clips = [encode(images[rows, clip, last_real[:, clip]], sizes) for clip in range(mask.shape[1])]
    maps = torch.stack([features.maps for features in clips], 1)
    return clips[0]._replace(maps=(maps * weights.to(maps.dtype)).sum(1))

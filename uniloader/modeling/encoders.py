"""A head's way to the encoders that all tasks share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from uniloader.modeling.image_encoder import ImageEncoder, ImageFeatures
from uniloader.modeling.text_encoder import TextEncoder
from uniloader.structures import Batch
from uniloader.transforms.normalize import Normalize
from uniloader.utils.errors import ConfigError


class Encoders:
    """A head's access to the shared image and text encoders, which it receives as `encoders`.

    It is no module, so a head may keep it without owning its weights. The text encoder, and the tokenizer,
    exist only if the head's constructor reads `text_dim`.

    Args:
        image_encoder: The model's image encoder.
        make_text_encoder: Returns the task's text encoder, when that is first needed.
        normalize: The task's `Normalize`. It is undone if the backbone expects other statistics.
    """

    def __init__(
        self,
        image_encoder: ImageEncoder,
        make_text_encoder: Callable[[], TextEncoder],
        normalize: Normalize | None,
    ) -> None:
        self._image_encoder = image_encoder
        self._to_undo = None if normalize is None or image_encoder.expects(normalize) else normalize
        self._text_encoder: TextEncoder | None = None
        self._make_text_encoder: Callable[[], TextEncoder] | None = make_text_encoder

    @property
    def image_dim(self) -> int:
        """The channels of the feature maps."""
        return self._image_encoder.dim

    @property
    def text_dim(self) -> int:
        """The length of a token's vector."""
        return self._text().dim

    def images(self, batch: Batch) -> ImageFeatures:
        """Return the features of the batch's `images`, which reach the backbone with its own statistics."""
        if "images" not in batch:
            raise ConfigError("the head needs images, but the batch has none. Give the dataset its images.")
        if self._to_undo is not None and batch["images"].is_floating_point():
            batch = {**batch, "images": self._image_encoder.normalised(self._to_undo.undone(batch["images"]))}
        return encode_clips(self._image_encoder, batch)

    def text(self, batch: Batch) -> Tensor:
        """Return the (B, L, `text_dim`) vectors of the batch's `input_ids` and `attention_mask`."""
        return self._text()(batch["input_ids"], batch["attention_mask"])

    def new_word_classifier(self) -> nn.Module:
        """Return a new module from `text_dim` to token logits, pretrained if possible. For constructors."""
        return self._text().new_word_classifier()

    def _seal(self) -> None:
        """Make no text encoder from now on, as the optimiser would not know of it."""
        self._make_text_encoder = None

    def _text(self) -> TextEncoder:
        if self._text_encoder is None:
            if self._make_text_encoder is None:
                raise ConfigError("the head has no text encoder. Read encoders.text_dim in its constructor.")
            self._text_encoder = self._make_text_encoder()
        return self._text_encoder


def encode_clips(encode: Callable[[Tensor, Tensor | None], ImageFeatures], batch: Batch) -> ImageFeatures:
    """Return one feature map per sample, heeding the batch's `frame_mask` if it has one.

    A sample's map is the mean over its clips, in which padding repeats the last real frame.
    """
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

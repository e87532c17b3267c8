"""A head's way to the encoders that all tasks share."""

from collections.abc import Callable

from torch import Tensor, nn

from uniloader.modeling.image_encoder import ImageEncoder
from uniloader.modeling.image_features import ImageFeatures
from uniloader.modeling.masked_clips import encode_clips
from uniloader.modeling.text_encoder import TextEncoder
from uniloader.structures import Batch
from uniloader.transforms.normalize import Normalize
from uniloader.utils.errors import ConfigError


class Encoders:
    """What a head gets as `encoders`. It is no module, so a head may keep it without owning its weights.

    The text encoder, and the tokenizer, exist only if the head's constructor reads `text_dim`.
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
        """The features of the batch's `images`, which reach the backbone with its own statistics."""
        if "images" not in batch:
            raise ConfigError("the head needs images, but the batch has none. Give the dataset its images.")
        if self._to_undo is not None and batch["images"].is_floating_point():
            batch = {**batch, "images": self._image_encoder.normalised(self._to_undo.undone(batch["images"]))}
        return encode_clips(self._image_encoder, batch)

    def text(self, batch: Batch) -> Tensor:
        """(B, L, `text_dim`), for the batch's `input_ids` and `attention_mask`."""
        return self._text()(batch["input_ids"], batch["attention_mask"])

    def new_word_classifier(self) -> nn.Module:
        """For a constructor: a module from `text_dim` to token logits, pretrained where there is one."""
        return self._text().new_word_classifier()

    def _seal(self) -> None:
        """An encoder made after this would be unknown to the optimiser."""
        self._make_text_encoder = None

    def _text(self) -> TextEncoder:
        if self._text_encoder is None:
            if self._make_text_encoder is None:
                raise ConfigError("the head has no text encoder. Read encoders.text_dim in its constructor.")
            self._text_encoder = self._make_text_encoder()
        return self._text_encoder

"""Transformer layers in which text attends to an image."""

from functools import partial

import torch
from torch import Tensor, nn

from uniloader.modeling.image_encoder import ImageFeatures
from uniloader.utils.errors import ConfigError

_ATTENTION_HEAD_DIM = 32
_POSITION_OCTAVES = 4


class Fusion(nn.Module):
    """Transformer layers in which text attends to itself and to an image.

    Args:
        dim: The length of the text's vectors.
        image_dim: The channels of the image's feature map.
        layers: The number of layers.
        dropout: The probability of dropout in each.
    """

    def __init__(self, dim: int, image_dim: int, layers: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        if min(dim, layers) < 1 or not 0 <= dropout < 1:
            raise ConfigError(
                f"DIM is {dim}, LAYERS {layers} and DROPOUT {dropout}. "
                "Give at least 1 for the first two, and a DROPOUT from 0 to below 1."
            )
        heads = max(n for n in range(1, max(1, dim // _ATTENTION_HEAD_DIM) + 1) if dim % n == 0)
        self.project = nn.Sequential(nn.Linear(image_dim, dim), nn.LayerNorm(dim))
        self.place = nn.Linear(4 * _POSITION_OCTAVES, dim)
        new_layer = partial(nn.TransformerDecoderLayer, activation="gelu", batch_first=True, norm_first=True)
        self.layers = nn.ModuleList(new_layer(dim, heads, 2 * dim, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(dim)

    def memory(self, images: ImageFeatures) -> tuple[Tensor, Tensor]:
        """Return the images' tokens, projected and marked with their positions, and their mask."""
        tokens = self.project(images.tokens)
        octaves = torch.pi * 2 ** torch.arange(_POSITION_OCTAVES, device=tokens.device)
        angles = (images.positions[..., None] * octaves).flatten(2)
        return tokens + self.place(torch.cat([angles.sin(), angles.cos()], -1).to(tokens.dtype)), images.mask

    def forward(self, text: Tensor, text_mask: Tensor | None, memory: Tensor, memory_mask: Tensor) -> Tensor:
        """Return new (B, L, dim) vectors. With None for `text_mask`, a token sees only those before it."""
        if text_mask is None:
            later = torch.ones(text.shape[1], text.shape[1], dtype=torch.bool, device=text.device).triu(1)
            masks = {"tgt_mask": later}
        else:
            masks = {"tgt_key_padding_mask": text_mask == 0}
        for layer in self.layers:
            text = layer(text, memory, memory_key_padding_mask=~memory_mask, **masks)
        return self.norm(text)

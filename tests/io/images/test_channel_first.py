import itertools

import numpy as np
import pytest

from uniloader.io.images.pixels import copy_channel_first


@pytest.mark.parametrize("shape", [(5, 7), (1, 4), (4, 1), (1, 1), (3, 3), (2, 6, 4), (2, 3, 4, 5)])
def test_every_layout_gives_the_same_planes_and_leaves_the_padding(shape):
    height, width = shape[-2:]
    large = np.random.default_rng(0).integers(1, 256, (*shape[:-2], 9, 9, 3), dtype=np.uint8)
    planar = np.moveaxis(np.moveaxis(large, -1, -3).copy(), -3, -1)
    repeated_row = np.broadcast_to(large[..., :1, :, :], large.shape)
    sources = large, planar, large.swapaxes(-3, -2), large[..., ::-1], repeated_row
    for source, down, across in itertools.product(sources, (1, -1), (1, -1)):
        pixels = source[..., 1 : 1 + height, 2 : 2 + width, :][..., ::down, ::across, :]
        pixels.flags.writeable = False
        out = np.zeros((*shape[:-2], 3, 8, 8), np.uint8)
        copy_channel_first(pixels, out[..., :height, :width])
        np.testing.assert_array_equal(out[..., :height, :width], np.moveaxis(pixels, -1, -3))
        assert np.count_nonzero(out) == pixels.size

import numpy as np
import pytest

from uniloader import Record, Sample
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
from uniloader.transforms.needed_size import sizing_for
from uniloader.transforms.normalize import Normalize
from uniloader.transforms.temporal import SampleFrames


def on_pixels(sample, rng):
    return sample


@pytest.mark.parametrize(
    ("transforms", "needed"),
    [
        ([ResizeShortestEdge(224), RandomCrop(224), RandomFlip(), Normalize()], (224, 298)),
        ([RandomFlip(), SampleFrames(), ResizeShortestEdge([120, 240])], (240, 320)),
        ([ResizeShortestEdge(240, max_size=160)], (120, 160)),
        ([ResizeShortestEdge(800)], (480, 640)),
        ([ResizeShortestEdge(400), Resize(120)], (120, 160)),
        ([ResizeShortestEdge(120), Resize(400)], (120, 160)),
        ([Resize((60, 320))], (240, 320)),
        ([PadResize(160)], (120, 160)),
        ([CenterCrop(400), Resize(100)], (120, 160)),
        ([RandomCrop(224)], (480, 640)),
        ([RandomResizedCrop(224)], (336, 448)),
        ([RandomResizedCrop(120, scale=(0.75, 1), ratio=(1, 1))], (120, 160)),
        ([RandomChoice([Resize(60), [RandomFlip(), ResizeShortestEdge(240)]])], (240, 320)),
        ([RandomChoice([Resize(60), RandomFlip()])], (480, 640)),
        ([on_pixels, Resize(60)], (480, 640)),
        ([Resize(240), on_pixels, Resize(60)], (240, 320)),
        ([], (480, 640)),
    ],
)
def test_the_size_that_a_chain_needs(transforms, needed):
    assert sizing_for(transforms).needed((480, 640)) == needed


@pytest.mark.parametrize("size", [(480, 640), (900, 200), (150, 1000)])
def test_no_mild_random_crop_asks_for_more(size):
    crop, rng = RandomResizedCrop(64, scale=(0.8, 1)), np.random.default_rng(0)
    largest = max(crop.view(size, Sample(record=Record(key="a")), rng).scale for _ in range(500))
    assert 0.99 * largest <= sizing_for([crop]).needed(size)[0] / size[0] <= 1.2 * largest

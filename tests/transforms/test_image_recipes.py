import pickle

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tests.tasks.text_data import config, evaluation_batches, train_batches
from uniloader import ConfigError, Record, Sample
from uniloader.io.images.pixels import Decoded
from uniloader.transforms.canvas import Canvas, run_chain
from uniloader.transforms.choice import RandomChoice
from uniloader.transforms.geometry import (
    CenterCrop,
    PadResize,
    RandomCrop,
    RandomFlip,
    Resize,
    ResizeShortestEdge,
)
from uniloader.transforms.libraries import ImageNetRecipe
from uniloader.transforms.text import Paragraph
from uniloader.utils.global_rng import seed_globals

RANDOM_CROP = [ResizeShortestEdge(16), RandomCrop(16)]


def drawn_image(height=30, width=47):
    return np.random.default_rng(1).integers(256, size=(height, width, 3), dtype=np.uint8)


def apply(transform, image, seed=0, **fields):
    seed_globals(seed)
    return transform(Sample(record=Record(key="k"), image=image, **fields), np.random.default_rng(seed))


def distance(a, b):
    return np.abs(np.asarray(a, dtype=float) - np.asarray(b)).max()


@pytest.mark.parametrize(("size", "bars"), [((30, 47), (0, 8)), ((40, 20), (10, 0)), ((21, 20), (0, 0))])
@pytest.mark.parametrize("interpolation", ["bilinear", "nearest"])
def test_pad_resize_matches_pillow(size, bars, interpolation):
    padded = ImageOps.expand(Image.fromarray(drawn_image(*size)), bars)
    expected = padded.resize((16, 16), Image.Resampling[interpolation.upper()])
    assert distance(apply(PadResize(16, interpolation), drawn_image(*size)).image, expected) <= 1


def test_pad_resize_carries_boxes_to_any_shape():
    sample = apply(PadResize((10, 40)), drawn_image(20, 40), boxes=np.array([[0.0, 0, 40, 20]]))
    assert sample.image.shape == (10, 40, 3) and sample.boxes.tolist() == [[10, 0, 30, 10]]


def test_choices_are_uniform_and_drawn_once_per_clip():
    choice, clip = RandomChoice([RANDOM_CROP, PadResize(8), []]), np.stack([drawn_image()] * 3)
    results = [apply(choice, clip, seed).image for seed in range(300)]
    assert all((frames == frames[0]).all() for frames in results)
    heights, counts = np.unique([frames.shape[1] for frames in results], return_counts=True)
    assert heights.tolist() == [8, 16, 30] and counts.tolist() == pytest.approx([100] * 3, abs=25)


def test_a_choice_and_a_text_transform_fuse_with_their_neighbours():
    scales = []

    class Source(Decoded):
        def decode(self, scale=1.0):
            scales.append(scale)
            return super().decode(scale)

    canvas = Canvas(Source(drawn_image(64, 64)))
    chain = [Resize(32), Paragraph(), RandomChoice([RANDOM_CROP]), RandomFlip(), Resize(8)]
    run_chain(chain, canvas, Sample(record=Record(key="k"), texts=["a"]), np.random.default_rng(0))
    assert canvas.pixels().shape == (8, 8, 3) and scales == [1 / 8]


@pytest.mark.parametrize(
    ("choices", "expected"),
    [([RANDOM_CROP], "crop"), ([PadResize(16)], "pad"), ([PadResize(16), RANDOM_CROP], "crop")],
)
def test_evaluation_crops_the_middle_unless_padding_is_the_only_choice(choices, expected):
    middle = apply(CenterCrop(16), apply(ResizeShortestEdge(16), drawn_image()).image).image
    wanted = {"crop": middle, "pad": apply(PadResize(16), drawn_image()).image}[expected]
    assert all(
        (apply(RandomChoice(choices).for_test(), drawn_image(), s).image == wanted).all() for s in range(4)
    )


def test_choices_are_built_from_a_config(tmp_path):
    def cfg(*choices):
        task = {"TYPE": "Caption", "TRANSFORMS": [{"NAME": "RandomChoice", "CHOICES": list(choices)}]}
        return config(tmp_path, task, [(0, ["a"]), (1, ["b"])])

    good = cfg({"NAME": "PadResize", "SIZE": 6}, ["RandomFlip", {"NAME": "RandomCrop", "SIZE": 4}])
    assert {side for batch in train_batches(good, 9) for side in batch["image_sizes"][:, 0].tolist()} == {
        4,
        6,
    }
    assert evaluation_batches(good)[0]["images"].shape == (2, 3, 4, 4)
    with pytest.raises(ConfigError, match=r"CHOICES\.1\.0.*Did you mean RandomFlip"):
        train_batches(cfg("PadResize", ["RandomFlop"]))
    with pytest.raises(ConfigError, match="Normalize.*cannot be a choice"):
        train_batches(cfg(["ImageNetRecipe"]))


@pytest.mark.parametrize("size", [32, 224, 384])
def test_imagenet_evaluation_matches_timm_at_any_size(size):
    from timm.data import create_transform

    expected = create_transform(size, interpolation="bicubic")(Image.fromarray(drawn_image(90, 131)))
    ours = drawn_image(90, 131)
    for transform in ImageNetRecipe(size).for_test().transforms:
        ours = apply(transform, ours).image
    assert ours.shape == (3, size, size) and distance(ours, expected) < 2.1 / 255 / 0.224


def test_imagenet_training_has_the_settings_of_timm():
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    crop, flip, augment, _, _, erase = create_transform(
        96, True, interpolation="bicubic", **options
    ).transforms
    ours = ImageNetRecipe(96).transforms
    assert (ours[0].scale, ours[0].ratio, ours[1].prob) == (crop.scale, crop.ratio, flip.p)
    assert [vars(op) for op in ours[2]._augment.ops] == [vars(op) for op in augment.ops]
    assert len(ours) == 5 and vars(ours[4]._erase) == vars(erase)


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", ""])
def test_imagenet_training_is_keyed_and_draws_once_per_clip(policy):
    recipe = pickle.loads(pickle.dumps(ImageNetRecipe(24, rand_augment=policy)))
    clip, erased = np.stack([drawn_image()] * 3), 0
    for seed in range(60):
        frames = apply(recipe, clip, seed).image
        assert frames.shape == (3, 3, 24, 24) and frames.equal(apply(recipe, clip, seed).image)
        noise = frames[0] != frames[1]
        assert noise.equal(frames[1] != frames[2]) and noise.float().mean() < 0.4
        erased += bool(noise.any())
    assert erased == pytest.approx(15, abs=8)


def test_the_recipe_runs_in_a_loader(tmp_path):
    task = {"TYPE": "Caption", "TRANSFORMS": [{"NAME": "ImageNetRecipe", "SIZE": 16, "ERASE_PROB": 1}]}
    cfg = config(tmp_path, task, [(0, ["a"]), (1, ["b"])])
    (first,), (again,) = train_batches(cfg), train_batches(cfg)
    assert first["images"].dtype == torch.float32 and first["images"].equal(again["images"])
    assert len(first["images"].unique()) > 30 > len(evaluation_batches(cfg)[0]["images"].unique())


def test_the_recipe_refuses_boxes_and_unknown_policies():
    with pytest.raises(ConfigError, match="away from its boxes"):
        apply(ImageNetRecipe(16), drawn_image(), boxes=np.array([[0.0, 0, 47, 30]]))
    with pytest.raises(ConfigError, match="cannot read the RAND_AUGMENT 'strong'"):
        ImageNetRecipe(rand_augment="strong")

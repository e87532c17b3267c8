import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from tests.transforms.records import encoded, image_of, load
from uniloader import TASKS, TRANSFORMS, ConfigError, Record

RECIPE = [
    {"NAME": "ResizeShortestEdge", "SIZE": 224, "INTERPOLATION": "bicubic"},
    {"NAME": "RandomCrop", "SIZE": 224},
    "RandomFlip",
]


@TASKS.register()
class Window:
    requires = ("image",)

    def encode(self, sample, rng):
        return {"window": sample.window}

    def collate(self, items):
        return items[0]


@TRANSFORMS.register()
class Blacken:
    def __call__(self, sample, rng):
        sample.image[:] = 0
        return sample


def psnr(first, second):
    return 10 * np.log10(255**2 / max(np.mean((np.float32(first) - np.float32(second)) ** 2), 1e-6))


def fidelity(folder, paths):
    """The worst PSNR of evaluation against Pillow, and the median of training."""
    records = [Record(key=path.name, image=str(path)) for path in paths]
    batches = [load(folder, records, RECIPE, "Window", mode) for mode in ("test", "fast")]
    scores = []
    for path, evaluated, trained in zip(paths, *batches, strict=True):
        image = Image.open(path).convert("RGB")
        resized = v2.Resize(224, v2.InterpolationMode.BICUBIC)(image)
        x1, y1, x2, _ = np.rint(
            np.multiply(trained["window"], np.tile(np.divide(resized.size, image.size), 2))
        )
        crop = np.asarray(resized.crop((min(x1, x2), y1, max(x1, x2), y1 + 224)))[:, :: 1 if x1 < x2 else -1]
        scores.append((psnr(image_of(evaluated), v2.CenterCrop(224)(resized)), psnr(image_of(trained), crop)))
    return np.min(scores, axis=0)[0], np.median(scores, axis=0)[1]


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


def test_pixels_are_close_to_pillows_on_coco(tmp_path, real_data):
    paths = sorted((real_data / "coco-mini").glob("*2017/*.jpg"))
    worst_in_evaluation, median_in_training = fidelity(tmp_path, paths)
    print(f"evaluation {worst_in_evaluation:.1f} dB at worst, training {median_in_training:.1f} dB")
    assert len(paths) == 239 and worst_in_evaluation >= 45 and median_in_training >= 30


def test_pixels_are_close_to_pillows_on_drawn_images(tmp_path):
    for size in [(640, 480), (333, 500), (1001, 935), (150, 100)]:
        Image.fromarray(noise(30, 30)).resize(size, Image.Resampling.BICUBIC).save(
            tmp_path / f"{size[0]}.jpg"
        )
    worst_in_evaluation, median_in_training = fidelity(tmp_path, sorted(tmp_path.glob("*.jpg")))
    assert worst_in_evaluation >= 45 and median_in_training >= 30


@pytest.mark.parametrize(
    ("size", "expected"), [((375, 500), [768, 1024]), ((500, 333), [1024, 682]), ((600, 600), [800, 800])]
)
def test_detection_resize(tmp_path, size, expected):
    record = Record(key="k", image=noise(*size), boxes=[[0, 0, *size[::-1]]], labels=[1], relations=[])
    resize = {"NAME": "ResizeShortestEdge", "SIZE": 800, "MAX_SIZE": 1024}
    (batch,) = load(tmp_path, [record], [resize], "SceneGraph")
    assert batch["image_sizes"].tolist() == [expected] and batch["original_sizes"].tolist() == [list(size)]
    assert batch["targets"][0]["boxes"].tolist() == [[0, 0, *expected[::-1]]]


def test_detection_normalisation_is_the_same_on_the_cpu_and_on_a_device(tmp_path):
    pixels, mean = noise(4, 5), [102.9801, 115.9465, 122.7717]
    options = {"MEAN": mean, "STD": 1, "SCALE": 1, "CHANNELS": "BGR"}
    (batch,) = load(tmp_path, [Record(key="k", image=pixels)], [{"NAME": "Normalize", **options}])
    assert np.allclose(image_of(batch), pixels[..., ::-1] - mean, atol=1e-4)
    normalize = TRANSFORMS.get("Normalize")(mean, 1, 1, "BGR")
    assert torch.allclose(normalize.on_device(torch.from_numpy(pixels).permute(2, 0, 1)), batch["images"][0])


def test_padding_does_not_uncover_what_a_crop_took_away(tmp_path):
    crops = [{"NAME": "CenterCrop", "SIZE": size} for size in (4, 8)]
    (batch,) = load(tmp_path, [Record(key="k", image=noise(12, 12))], crops)
    assert np.array_equal(image_of(batch), np.pad(noise(12, 12)[4:8, 4:8], [(2, 2), (2, 2), (0, 0)]))


@pytest.mark.parametrize("mode", ["fast", "exact"])
@pytest.mark.parametrize("size", [(1, 1), (1, 70), (70, 1), (9, 500), (67, 71)])
def test_tiny_and_thin_images_load_in_every_orientation(tmp_path, size, mode):
    grey = Image.new("RGB", size, (90, 90, 90))
    records = [Record(key=n, image=encoded(grey, kind, n)) for n in range(1, 9) for kind in ("JPEG", "PNG")]
    for batch in load(tmp_path, records, ["RandomFlip", {"NAME": "RandomResizedCrop", "SIZE": 4}], mode=mode):
        assert image_of(batch).shape == (4, 4, 3) and np.abs(image_of(batch) - 90.0).max() <= 1


def test_a_transform_that_writes_leaves_the_datasets_array_alone(tmp_path):
    record = Record(key="k", image=noise(4, 4))
    assert not load(tmp_path, [record], ["Blacken"])[0]["images"].any()
    assert np.array_equal(record.image, noise(4, 4))


def test_torchvisions_random_transforms_repeat_in_training_and_rest_in_evaluation(tmp_path):
    records, jitter = [Record(key="k", image=noise(6, 6))], {"NAME": "torchvision.ColorJitter", "HUE": 0.4}
    first, again = (
        [image_of(b).tobytes() for b in load(tmp_path, records, [jitter], passes=3)] for _ in "12"
    )
    assert first == again and len(set(first)) == 3
    assert np.array_equal(image_of(load(tmp_path, records, [jitter], mode="test")[0]), noise(6, 6))


@pytest.mark.parametrize("name", ["RandomCrop", "RandomResizedCrop"])
def test_torchvisions_crops_keep_their_size_in_evaluation_and_refuse_boxes(tmp_path, name):
    crop = {"NAME": f"torchvision.{name}", "SIZE": 8}
    (batch,) = load(tmp_path, [Record(key="k", image=noise(8, 20))], [crop], mode="test")
    assert np.array_equal(image_of(batch), noise(8, 20)[:, 6:14])
    with pytest.raises(ConfigError, match="away from its boxes"):
        load(tmp_path, [Record(key="k", image=noise(8, 20), boxes=[[0, 0, 2, 2]])], [crop])

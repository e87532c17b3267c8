import pytest
import torch
from torch.nn import functional

from uniloader import ConfigError
from uniloader.modeling import ImageFeatures
from uniloader.modeling.image_encoder import ImageEncoder
from uniloader.transforms.normalize import Normalize

TINY_SWIN = {"img_size": 64, "embed_dim": 12, "depths": (1, 1, 1, 1), "window_size": 2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
@torch.no_grad()
def test_pooled_features_are_timms_own(name):
    encoder, images = ImageEncoder(name, False, {}, pooled=True).eval(), torch.randn(2, 3, 64, 64)
    features = encoder(images, torch.tensor([[64, 64], [32, 64]]))
    expected = torch.cat([encoder.backbone(images[:1]), encoder.backbone(images[1:, :, :32])])
    torch.testing.assert_close(features.pooled(), expected, atol=1e-4, rtol=1e-4)
    assert features.mask.tolist() == [[True], [True]]
    with pytest.raises(ConfigError, match="global_pool"):
        ImageEncoder(name, False, {"global_pool": ""}, pooled=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("", {}),
        ("test_resnet", {}),
        ("test_convnext", {}),
        ("test_vit", {}),
        ("swin_tiny_patch4_window7_224", TINY_SWIN),
    ],
)
@torch.no_grad()
def test_features_ignore_padding_and_neighbours(name, options):
    encoder = ImageEncoder(name, False, options).eval()
    images, sizes = torch.randn(3, 3, 96, 100), torch.tensor([[50, 100], [96, 40], [50, 100]])
    together = encoder(images, sizes)
    assert together.pooled().shape == (3, encoder.dim)
    boxes = [torch.tensor([[0.0, 0, width, height]]) for height, width in sizes]
    for row, (height, width) in enumerate(sizes):
        alone = encoder(images[row : row + 1, :, :height, :width])
        torch.testing.assert_close(together.pooled()[row], alone.pooled()[0], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(together.positions[row][together.mask[row]], alone.positions[0])
        torch.testing.assert_close(
            together.regions(boxes, 2)[row], alone.regions([boxes[row]], 2)[0], atol=1e-4, rtol=1e-4
        )


def test_with_batch_statistics_the_padded_cells_are_masked():
    features = ImageEncoder("test_resnet", False, {})(
        torch.randn(2, 3, 96, 96), torch.tensor([[96, 96], [33, 32]])
    )
    assert features.mask.sum(1).tolist() == [9, 2]


def test_regions_are_read_where_the_box_is():
    maps = torch.arange(8.0).view(1, 1, 2, 4)
    features = ImageFeatures(maps, torch.tensor([[2, 4]]), torch.tensor([[1 / 10, 1 / 20]]))
    assert features.regions([torch.tensor([[40.0, 10, 60, 20]])], 1).item() == 6


def test_uint8_pixels_are_normalised():
    encoder, pixels = ImageEncoder("", False, {}), torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    torch.testing.assert_close(
        encoder(pixels).maps, encoder(Normalize().on_device(pixels)).maps, atol=1e-4, rtol=1e-4
    )


def test_the_direction_of_motion_is_learnt():
    def clips(count):
        """Each clip and its reverse, which has the same frames."""
        frames = torch.zeros(count, 3, 3, 16, 48)
        for clip, left, top in zip(
            frames, torch.randint(16, (count,)), torch.randint(8, (count,)), strict=True
        ):
            for time, frame in enumerate(clip):
                frame[:, top : top + 8, left + 12 * time : left + 12 * time + 8] = 2
        return torch.cat([frames, frames.flip(1)]), torch.arange(2).repeat_interleave(count)

    encoder = ImageEncoder("", False, {})
    classifier = torch.nn.Linear(encoder.dim, 2)
    optimizer = torch.optim.Adam([*encoder.parameters(), *classifier.parameters()], 1e-3)
    for _ in range(40):
        images, directions = clips(4)
        optimizer.zero_grad()
        functional.cross_entropy(classifier(encoder(images).pooled()), directions).backward()
        optimizer.step()
    images, directions = clips(16)
    assert (classifier(encoder(images).pooled()).argmax(1) == directions).float().mean() > 0.9


@pytest.mark.parametrize(
    ("name", "pretrained", "options", "message"),
    [
        ("resnet18x", False, {}, "Did you mean resnet18"),
        ("", True, {}, "no pretrained weights"),
        ("test_resnet", False, {"colour": 3}, "colour.*BACKBONE_OPTIONS"),
    ],
)
def test_mistakes_are_named(name, pretrained, options, message):
    with pytest.raises(ConfigError, match=message):
        ImageEncoder(name, pretrained, options)

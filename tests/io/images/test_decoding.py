import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.transforms.records import encoded
from uniloader import DataError
from uniloader.io.images.decoding import open_image

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8))


def decoded(media):
    opened = open_image(media)
    pixels = opened.decode()[0]
    assert pixels.shape == (*opened.size, 3) and pixels.dtype == np.uint8
    return pixels.astype(int)


def as_pillow_shows_it(file):
    image = ImageOps.exif_transpose(Image.open(file))
    if image.mode.startswith("I"):
        values = np.asarray(image)
        grey = np.where(values == image.info.get("transparency", -1), 255, np.rint(values / 257))
        return np.stack([grey] * 3, axis=-1)
    colours = np.asarray(image.convert("RGBA"), dtype=float)
    opacity = colours[..., 3:] / 255
    return colours[..., :3] * opacity + 255 * (1 - opacity)


def test_real_images_decode_as_pillow_shows_them(real_data):
    paths, refused = sorted(real_data.glob("images-[pe][ix]*/*.*")), []
    for path in paths:
        try:
            assert np.abs(decoded(str(path)) - as_pillow_shows_it(path)).max() <= 1, path.name
        except DataError as error:
            assert path.name in str(error)
            refused.append(path.name)
    assert len(paths) == 45 and refused == ["truncated_image.png", "truncated_jpeg.jpg"]


@pytest.mark.parametrize(
    ("mode", "kind", "colour", "expected"),
    [
        ("RGB", "JPEG", (200, 30, 90), (200, 30, 90)),
        ("L", "JPEG", 77, (77, 77, 77)),
        ("CMYK", "JPEG", (0, 255, 255, 0), (255, 0, 0)),
        ("RGBA", "PNG", (255, 0, 0, 51), (255, 204, 204)),
        ("RGBA", "WEBP", (9, 9, 9, 0), (255, 255, 255)),
        ("LA", "PNG", (0, 204), (51, 51, 51)),
        ("P", "GIF", (10, 200, 30), (10, 200, 30)),
        ("1", "PNG", 1, (255, 255, 255)),
        ("I;16", "PNG", 25700, (100, 100, 100)),
        ("I;16B", "TIFF", 25700, (100, 100, 100)),
        ("RGB", "BMP", (1, 2, 3), (1, 2, 3)),
    ],
)
def test_each_kind_of_image_has_the_right_tones(mode, kind, colour, expected):
    assert np.abs(decoded(encoded(Image.new(mode, (9, 7), colour), kind)) - expected).max() <= 1


def test_a_transparent_palette_entry_turns_white():
    assert (decoded(encoded(Image.new("P", (3, 3), (9, 9, 9)), transparency=0)) == 255).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_comes_out_upright(kind):
    for orientation in range(1, 9):
        content = encoded(NOISE, kind, orientation)
        assert open_image(content).orientation == orientation
        for media in (content, Image.open(io.BytesIO(content))):
            assert np.abs(decoded(media) - as_pillow_shows_it(io.BytesIO(content))).max() <= 1
            assert open_image(media).size == (20, 30)


@pytest.mark.parametrize(("scale", "reduction"), [(2, 1), (0.51, 1), (0.5, 2), (0.2, 4), (0.01, 8)])
def test_a_jpeg_decodes_at_the_smallest_scale_that_covers_the_output(scale, reduction):
    pixels, *scales = open_image(encoded(NOISE.resize((160, 80)), "JPEG")).decode(scale)
    assert pixels.shape == (80 // reduction, 160 // reduction, 3) and scales == [1 / reduction] * 2


def test_a_reduced_jpeg_that_is_turned_does_not_shift():
    upright = Image.new("L", (161, 80))
    upright.paste(255, (81, 0, 161, 80))
    pixels, scale, _ = open_image(encoded(upright, "JPEG", 3)).decode(1 / 8)
    assert abs((pixels[0, :, 0] < 128).sum() - 81 * scale) <= 0.5


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("part", [0, 0.02, 0.8])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_file_that_is_cut_short_is_reported_by_name(tmp_path, kind, part):
    content = encoded(NOISE, kind)
    (tmp_path / "cut").write_bytes(content[: int(len(content) * part)])
    with pytest.raises(DataError, match=f"{tmp_path.name}/cut.*Replace or remove"):
        decoded(str(tmp_path / "cut"))


@pytest.mark.parametrize("array", [np.zeros((4, 4, 3)), np.zeros((3, 4, 4), np.uint8)])
def test_an_array_of_another_layout_is_refused(array):
    with pytest.raises(DataError, match=r"Give \(H, W, 3\) uint8"):
        open_image(array)

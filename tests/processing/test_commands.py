"""Looking inside a config that has a processor."""

import base64
import html
import io
import re

import pytest
from PIL import Image

from tests.processing.data import config
from uniloader.inspection import bench
from uniloader.inspection.preview import preview_page


@pytest.mark.parametrize(
    ("name", "task", "shown"),
    [
        (
            "llava",
            "Caption",
            ["Caption on FlickrCaptions · LlavaProcessor", "><image></span>", "to be predicted"],
        ),
        ("vit_gpt2", "Caption", ["pixel_values 32×32", 'to be predicted" class="target">blue<']),
        ("siglip", "Retrieval", ["inputs.input_ids</b> 4×24", "pixel_values 32×32", "×1"]),
        ("bert", {"NAME": "MaskedLM", "MASK_PROB": 1}, ["[mask] → <b>circle", "Text lengths"]),
    ],
)
def test_preview_shows_each_samples_inputs(tmp_path, tiny, name, task, shown):
    page = html.unescape(preview_page(config(tmp_path, tiny(name), task), "config"))
    assert page.count("<article") == 4
    assert [text for text in shown if text not in page] == []


def test_bench_times_the_processor_as_a_stage(tmp_path, tiny):
    measurement = bench.measure(config(tmp_path, tiny("clip"), "Retrieval"), seconds=0, model=False)
    assert measurement.tasks[0].stages["process"] > 0
    assert "  process " in bench.report(measurement)


def test_preview_shows_the_colours_that_the_processor_has_normalised(tmp_path, tiny):
    cfg = config(tmp_path, tiny("clip"), "Retrieval", [["a cup"]])
    Image.new("RGB", (40, 40), (150, 90, 30)).save(tmp_path / "0.png")
    shown = re.findall(r"data:image/png;base64,([\w+/=]+)", preview_page(cfg, "config"))
    colours = [Image.open(io.BytesIO(base64.b64decode(data))).getpixel((5, 5)) for data in shown]
    assert colours == [(150, 90, 30)] * 2

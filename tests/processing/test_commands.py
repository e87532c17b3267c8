"""Looking inside a config that has a processor."""

import base64
import html
import io
import re

import pytest
from PIL import Image

from tests.inspection.chat_project import conversations, images, row, write_config
from tests.inspection.check.project import keys_trained_on
from tests.io.video.painted import write_video
from tests.processing.data import config
from uniloader.cli import main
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


@pytest.fixture
def chats(tmp_path, tiny):
    """A config on conversations with no, several and mixed pictures and videos."""
    files, videos = images(tmp_path, *range(4)), [f"{frames}.mp4" for frames in (6, 8)]
    for frames in (6, 8):
        write_video(tmp_path / f"{frames}.mp4", frames)
    rows = [
        row("a", "cat"),
        row("a", "cat", images=files[:3]),
        row("a", "cat", images=files[3:], videos=videos),
    ]
    task = {"TYPE": "Chat", "TRAIN": conversations(tmp_path, "train", rows), "BATCH_SIZE": 3}
    task["TRANSFORMS"] = [{"NAME": "ResizeShortestEdge", "SIZE": 28}]
    return str(write_config(tmp_path, tiny("qwen_vl"), {"t": task}))


@pytest.mark.parametrize(("cache", "entries"), [("OriginalCache", 4 + 2), ("ResizedCache", 4 + 6 + 8)])
def test_a_cache_is_filled_with_every_picture_and_video_of_a_conversation(chats, capsys, cache, entries):
    assert main(["cache", "--config-file", chats, "TASKS.t.CACHE", cache]) == 0
    lines = capsys.readouterr().out.splitlines()
    lines = [line for line in lines if "takes the fast path" not in line]  # the log, if it is set up
    assert (lines[0], int(lines[-1].split()[0])) == ("t/train: went through 3 of 3 records.", entries)
    assert keys_trained_on(chats, 1, "TASKS.t.CACHE", cache) == {"t": {"#0", "#1", "#2"}}


def test_bench_times_conversations_and_their_model(chats, capsys):
    assert main(["bench", "--config-file", chats, "--seconds", "0"]) == 0
    output = capsys.readouterr().out
    assert [stage for stage in ("decode", "process", "model step") if f"  {stage} " not in output] == []
    assert "unreadable" not in output

import base64
import io
import json

import numpy as np
from PIL import Image

from tests.inspection.recorded_runs import Run, samples_of
from uniloader.cli import main
from uniloader.inspection.page.markup import tag

HOSTILE = "</p><script>document.title=1</script><img src=x.png> \x1b[31m[bold]\"'&amp;"
SHOWN = HOSTILE.replace("\x1b", "\\x1b")
FILE_NAME = '<img src=y onerror="f()">\x1b[2J[red]{}.png'


def preview(run, *flags):
    output = run.folder / "preview.html"
    assert main(["preview", "--config-file", run.config_file(), "--output", str(output), *flags]) == 0
    return output


def pixels_of(image):
    return np.array(Image.open(io.BytesIO(base64.b64decode(image.get_attribute("href").partition(",")[2]))))


def test_only_tags_make_markup():
    inner = tag("b", "<")
    assert tag("p", inner, [None, "&"], title='"').markup == '<p title="&quot;"><b>&lt;</b>&amp;</p>'
    assert "<b>" not in tag("p", f"{inner}", inner.markup).markup
    assert tag("p", "\ud800 s3://me:secret@bucket/a").markup == "<p>\\ud800 s3://bucket/a</p>"


def test_users_texts_stay_text_in_pages_and_terminals(tmp_path, visit, capsys):
    run, task = Run(tmp_path, captions=[HOSTILE], name=FILE_NAME), "<i>\x1b[1m[blue]"
    run.document["DATASETS"]["images"]["NAMES"] = ["none", "<i>cat</i>", "</text><script>"]
    run.document["TASKS"] = {task: {"TYPE": "Caption", "WEIGHT": 9}}
    run.image_files[0].unlink()
    run.train("first", "TASK_DEFAULTS.BATCH_SIZE", 12)
    capsys.readouterr()
    assert run.replay(0) == 0
    printed = capsys.readouterr()
    assert "\x1b" not in printed.out + printed.err
    assert "<i>\\x1b[1m[blue], 12 samples (1 substituted)" in printed.out

    run.document["TASKS"] |= {"graphs": {"TYPE": "SceneGraph"}, "odd": {"TYPE": "OddValues"}}
    for path in (run.output / "replay_0.html", preview(run, "TASK_DEFAULTS.BATCH_SIZE", "12")):
        page = visit(path)
        text = page.locator("body").text_content()
        for expected in (SHOWN, '<img src=y onerror="f()">\\x1b[2J[red]0.png', "<i>cat</i>", "Left out"):
            assert expected in text
    assert "<i>whole</i> int" in text
    assert page.locator("#s2 article").first.locator("> dl dt").all_text_contents() == [
        "note",
        "score",
        "path",
    ]


def test_the_page_shows_the_batch_that_training_gets(tmp_path, visit):
    run = Run(tmp_path)
    run.document["TASKS"] = {"mlm": {"TYPE": {"NAME": "MaskedLM", "MASK_PROB": 0.5}}}
    run.document["TASK_DEFAULTS"]["TRANSFORMS"][-1] = {"NAME": "Normalize", "CHANNELS": "BGR"}
    previewed = preview(run)
    assert not run.output.exists()
    run.train("first")
    replayed = run.check("first", 0)
    labels = replayed["ranks"][0][0]["batch"]["labels"]
    assert run.replay(0) == 0
    for path in (previewed, run.output / "replay_0.html"):
        cards = visit(path).locator("article").all()
        for card, sample, row in zip(cards, samples_of(replayed), labels, strict=True):
            original, transformed = map(pixels_of, card.locator("image").all())
            assert np.array_equal(original, Image.open(sample["media"]))
            x1, y1, x2, y2 = map(int, sample["window"])
            crop = original[y1:y2, min(x1, x2) : max(x1, x2)]
            assert np.array_equal(transformed, crop[:, ::-1] if x1 > x2 else crop)
            assert card.locator(".window").get_attribute("x") == str(min(x1, x2))
            assert card.locator(".text").text_content() == sample["text"]
            answers = [chip[-1] for chip in card.locator(".target").all_text_contents()]
            assert answers == [chr(label) for label in row.tolist() if label >= 0]
            assert sample["source"] in card.text_content()


def test_every_kind_of_task_shows_what_it_adds(tmp_path, visit):
    run = Run(tmp_path)
    added = {"question": "which?", "choices": ["this", "that", "none"], "answer": 1, "referent": 1}
    run.listing.write_text(json.dumps([row | added for row in json.loads(run.listing.read_text())]))
    clips = [{"key": n, "video": [str(run.image_files[n])] * 6, "captions": ["a clip"]} for n in range(4)]
    (tmp_path / "clips.json").write_text(json.dumps(clips))
    clip_data = {"NAME": "ListedImages", "FILE": str(tmp_path / "clips.json")}
    run.document["TASK_DEFAULTS"]["TRANSFORMS"] = [{"NAME": "Resize", "SIZE": 32}]
    run.document["TASKS"] = {
        "graphs": {"TYPE": "SceneGraph", "WEIGHT": 5},
        "clips": {"TYPE": {"NAME": "Caption", "MAX_LENGTH": 5}, "TRAIN": clip_data},
        "frames": {
            "TYPE": {"NAME": "FrameSequence", "OUTPUTS": {"small": {"WIDTH": 16}}},
            "TRAIN": clip_data,
        },
        "matching": {"TYPE": "Matching"},
        "choice": {"TYPE": "MultipleChoice"},
        "referring": {"TYPE": "ReferringExpression"},
        "scored": {"TYPE": "Retrieval", "WEIGHT": 0, "TEST": {"val": "images"}},
    }
    page = visit(preview(run, "--samples", "2", "SOLVER.MAX_ITER", "640"))
    graphs, clips, frames, matching, choice, referring, scored = (
        section.locator("article").first for section in page.locator("section").all()[:-1]
    )
    assert page.locator("article").count() == 14
    assert page.locator("tr").nth(1).locator("td").all_text_contents() == [
        "graphs",
        "12",
        "4",
        "50.0%",
        "106.67",
    ]
    assert page.locator(".band").count() == 6
    assert graphs.locator(".box rect").count() == 4
    assert graphs.locator("ul li").text_content() == "0 cat dog 1 dog"
    assert [strip.locator("image").count() for strip in clips.locator(".strip").all()] == [4, 4]
    assert "clips, 4 records: 100.0% of texts are cut at 5" in page.locator("section").last.text_content()
    assert frames.locator("figcaption").last.text_content() == "small 16×32"
    assert "answers" in matching.locator("dt").all_text_contents()
    assert choice.locator("li b").text_content() == "that ✓"
    assert choice.locator(".chips").count() == 3
    assert referring.locator(".referent text").all_text_contents() == ["1 dog"] * 2
    assert scored.locator(".chips").count() == 2

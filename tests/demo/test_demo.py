import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from uniloader import get_cfg
from uniloader.cli import main
from uniloader.demo import write_demo
from uniloader.demo.scenes import COLOURS, OPPOSITES, random_scene
from uniloader.loader.run_setup import RunSetup

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("count", [1, 2, 4, 6])
def test_each_box_tightly_holds_its_colour(count):
    scene = random_scene(np.random.default_rng(count), count, size=96)
    pixels = np.asarray(scene.render()).astype(int)
    assert len(scene.objects) == count
    for item in scene.objects:
        rows, columns = np.nonzero(np.abs(pixels - COLOURS[item.colour]).max(2) < 20)
        assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == pytest.approx(
            item.box, abs=2
        )
    assert {(b, a, OPPOSITES[where]) for a, b, where in scene.relations} == set(scene.relations)


def test_the_files_read_back_as_the_scenes_they_show(tmp_path):
    cfg = get_cfg()
    cfg.merge_from_file(write_demo(tmp_path / "a: $b #c", 8, 3))
    for task in cfg.TASKS:
        setups = [RunSetup(cfg).task(task, split) for split in (None, "val")]
        assert [len(setup.dataset) for setup in setups] == [8, 3]
        if task in ("caption", "mlm"):
            tokenizer = setups[0].tokenizer
            for text in (text for index in range(8) for text in setups[0].dataset[index].captions):
                assert tokenizer.decode(tokenizer.tokenize(text)[0]) == text
    graphs = RunSetup(cfg).task("scene_graph").dataset
    for record in (graphs[index] for index in range(len(graphs))):
        centres = record.boxes.reshape(-1, 2, 2).mean(1)
        for (x, y), (colour,) in zip(centres.astype(int), record.attributes, strict=True):
            expected = COLOURS[graphs.metadata.attribute_names[colour]]
            assert np.array(Image.open(record.image))[y, x].tolist() == pytest.approx(expected, abs=40)
        for subject, other, predicate in record.relations:
            across, down = centres[other] - centres[subject]
            leads = {"left of": across, "right of": -across, "above": down, "below": -down}
            assert graphs.metadata.predicate_names[predicate] == max(leads, key=leads.get)


def test_writing_again_keeps_an_edited_config_and_follows_the_seed(tmp_path):
    config, text = write_demo(tmp_path, 4, 2), tmp_path / "data/text/train.txt"
    config.write_text("SEED: 7\n")
    first, stamp = text.read_text(), text.stat().st_mtime_ns
    assert write_demo(tmp_path, 4, 2).read_text() == "SEED: 7\n"
    assert text.stat().st_mtime_ns == stamp
    write_demo(tmp_path, 4, 2, seed=1)
    assert text.read_text() != first
    write_demo(tmp_path, 4, 2)
    assert text.read_text() == first


def test_the_command_ends_with_results_and_a_sheet_of_captions(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("uniloader.demo.write_demo", lambda folder: write_demo(folder, 4, 3))
    assert main(["demo", "--output", str(tmp_path), "SOLVER.MAX_ITER", "2", "DATALOADER.NUM_WORKERS=0"]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert set(results) == {"caption", "retrieval", "mlm", "scene_graph"}
    assert str(tmp_path / "captions.png") in capsys.readouterr().out
    with Image.open(tmp_path / "captions.png") as sheet:
        assert sheet.width > 2 * sheet.height and len(sheet.getcolors(1 << 20)) > 100


def test_a_file_as_the_output_is_refused(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["demo", "--output", str(tmp_path / "file")]) == 2
    assert "Choose another --output" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_every_task_clearly_beats_its_baseline(tmp_path):
    assert main(["demo", "--output", str(tmp_path)]) == 0
    subprocess.run([sys.executable, ROOT / "benchmarks/demo_quality.py", tmp_path], check=True)

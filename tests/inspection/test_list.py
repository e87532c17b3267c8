import os
import subprocess
import sys
from pathlib import Path

from uniloader.cli import main

PLUGIN = '''
from uniloader import DATASETS, configurable

@DATASETS.register()
class ListedPairs:
    """Pairs [bold]of\\x1b[2J things."""
    @configurable
    def __init__(self, where, limit=0): ...
    @classmethod
    def from_config(cls, cfg):
        return {"where": cfg.path("FOLDER"), "limit": cfg.get("MOST", 5)}
'''


def test_options_and_defaults_without_the_context(capsys):
    assert main(["list", "Caption", "Subset", "recipes"]) == 0
    out = capsys.readouterr().out
    for shown in (
        "MAX_LENGTH: 32",
        "DATASET (required)",
        "BY: record  (or picture)",
        "uniloader://coco.yaml",
    ):
        assert shown in out
    for hidden in ("TOKENIZER", "STAGE", "RandomFlip"):
        assert hidden not in out
    assert main(["list", "Captoin"]) == 2
    assert "Did you mean Caption?" in capsys.readouterr().err


def test_a_configs_imports_are_shown_with_the_options_that_they_read(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "config.yaml").write_text("IMPORTS: [mine.py]")
    assert main(["list", "ListedPairs", "--config-file", str(tmp_path / "config.yaml")]) == 0
    _, title, *options = capsys.readouterr().out.splitlines()
    assert title.endswith("Pairs [bold]of\\x1b[2J things.")
    assert [option.strip() for option in options] == ["FOLDER (required)", "MOST: 5"]


def test_the_reference_is_current():
    # In a process of its own, since other tests register components.
    command = [sys.executable, "-m", "uniloader", "list", "--markdown"]
    made = subprocess.check_output(command, encoding="utf-8", env={**os.environ, "PYTHONUTF8": "1"})
    assert "- `ADD_FULL_STOP`: " in made  # explained by a base class
    assert made == (Path(__file__).parents[2] / "docs/components.md").read_text("utf-8"), "Run `make docs`."

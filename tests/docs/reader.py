"""Does what a reader would do with each block of a page, in order, in the working directory.

python: It runs as a script of its own. After a first line `# name.py` it is saved and imported instead.
yaml: `uniloader check` takes it through the model, and each of its datasets is read. After a first line
    `# name.yaml` it is saved. With neither that nor `_BASE_` it is merged over `surroundings.yaml`, or,
    if it has a task's keys, over the captioning task there.
bash: Each `uniloader` or `python` command runs, and must end with the status 0.
sh: For installs, benchmarks and launchers, which other tests run. The files that it names must exist.
json, toml: It must parse.
text: For diagrams.
"""

import json
import re
import runpy
import shlex
import sys
import textwrap
import tomllib
from pathlib import Path

import yaml

from tests.docs.checkout import cut_short
from tests.docs.pages import ROOT
from uniloader import get_cfg
from uniloader.cli import main
from uniloader.config.imports import run_imports
from uniloader.config.tasks import TASK_KEYS
from uniloader.datasets.build import build_dataset
from uniloader.loader.pipeline.plan import open_pixels

_SURROUNDINGS = Path(__file__).with_name("surroundings.yaml")
_SHORTER = {"bench": ["--seconds", "0"]}


class Reader:
    def __init__(self, monkeypatch, endpoint):
        self.monkeypatch, self.endpoint = monkeypatch, endpoint

    def follow(self, block):
        ways = {"python": self.python, "yaml": self.yaml, "bash": self.bash, "sh": self.sh}
        parsers = {"json": json.loads, "toml": tomllib.loads, "text": str}
        if block.language in parsers:
            parsers[block.language](block.text)
        else:
            assert block.language in ways, f"Fence it as one of {', '.join([*ways, *parsers])}."
            ways[block.language](block._replace(text=self._confined(block.text)))

    def python(self, block):
        script = Path(block.file_name or f"line_{block.line}.py")
        script.write_text(block.text)
        if block.file_name:
            cfg = get_cfg()
            cfg.IMPORTS = [str(script)]
            run_imports(cfg)
        else:
            self._run_script(script)

    def yaml(self, block):
        file, own = Path(block.file_name or f"line_{block.line}.yaml"), yaml.safe_load(block.text)
        is_whole = block.file_name or "_BASE_" in own
        file.write_text(cut_short(block.text if is_whole else _completed(block.text, set(own))))
        self._uniloader("check", "--config-file", str(file))
        cfg = get_cfg()
        cfg.merge_from_file(file)
        for name in own.get("DATASETS", ()):  # also those that no task uses
            dataset = build_dataset(cfg.DATASETS, name, {"root_cfg": cfg, "stage": "train"})
            assert len(dataset) and all(open_pixels(dataset[i]).size for i in range(len(dataset))), name

    def bash(self, block):
        for program, *arguments in _commands(block.text):
            assert program in ("uniloader", "python"), f"Only a block fenced as sh may run {program}."
            (self._uniloader if program == "uniloader" else self._run_script)(*arguments)

    def sh(self, block):
        for words in _commands(block.text):
            assert words[0] != "uniloader" and words[1:2] != ["tools/train_net.py"], "Fence it as bash."
            if words[0] == "make":
                assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(), f"There is no target {words[1]}."
            for word in filter(re.compile(r"[\w/-]+\.(py|yaml|sbatch)").fullmatch, words):
                assert Path(word).exists() or (ROOT / word).exists(), f"There is no file {word}."

    def _uniloader(self, command, *arguments):
        assert main([command, *arguments, *_SHORTER.get(command, ())]) == 0, f"uniloader {command} failed."

    def _run_script(self, script, *arguments):
        self.monkeypatch.setattr(sys, "argv", [str(script), *arguments])
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as ending:
            assert not ending.code, f"{script} failed."

    def _confined(self, text):
        """With the test's own server for any host, and a folder of its own for any absolute path."""
        for variable in re.findall(r"\$\{(\w+)\}", text):
            self.monkeypatch.setenv(variable, f"dummy-{variable}")
        text = re.sub(r"https?://[\w.:-]+", self.endpoint, text)
        return re.sub(r"""(?<=[\s"'=])~?/(?=\w)""", f"{Path.cwd()}/root/", text)


def _commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


def _completed(fragment, keys):
    if not keys <= set(get_cfg()) and keys <= set(TASK_KEYS):
        fragment = "TASKS:\n  caption:\n" + textwrap.indent(fragment, "    ")
    base = yaml.safe_load(_SURROUNDINGS.read_text())
    mentioned = {name: task for name, task in base["TASKS"].items() if f"{name}:" in fragment}
    base["TASKS"] = mentioned or {"caption": base["TASKS"]["caption"]}
    Path("surroundings.yaml").write_text(yaml.safe_dump(base))
    return f"_BASE_: surroundings.yaml\n{fragment}"

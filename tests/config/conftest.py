import textwrap

import pytest

from uniloader import get_cfg


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    return write


@pytest.fixture
def load(write):
    """The defaults, merged with the text as main.yaml and then with the overrides."""

    def load(text="", *overrides):
        cfg = get_cfg()
        cfg.merge_from_file(write("main.yaml", text))
        cfg.merge_from_list(overrides)
        return cfg

    return load

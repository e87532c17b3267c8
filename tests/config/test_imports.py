import pytest

from uniloader import ConfigError
from uniloader.config.imports import run_imports

COUNTER = "with open(__file__ + '.runs', 'a') as file: file.write('x')"


def test_a_file_is_found_beside_its_yaml_and_runs_once(write, load, tmp_path):
    write("sub/mine.py", COUNTER)
    write("sub/base.yaml", "IMPORTS: [mine.py, json]")
    cfg = load("_BASE_: sub/base.yaml")
    run_imports(cfg)
    run_imports(load(cfg.dump()))
    assert (tmp_path / "sub/mine.py.runs").read_text() == "x"


def test_two_files_may_share_a_name(write, load, tmp_path):
    write("a/json.py", COUNTER)
    write("b/json.py", COUNTER)
    run_imports(load("IMPORTS: [a/json.py, b/json.py]"))
    assert len(list(tmp_path.glob("*/json.py.runs"))) == 2


def test_a_file_in_an_override_is_found_again_from_another_folder(write, load, tmp_path, monkeypatch):
    monkeypatch.chdir(write("sub/mine.py", COUNTER).parent)
    dumped = load("", "IMPORTS", "[mine.py]").dump()
    monkeypatch.chdir(tmp_path)
    run_imports(load(dumped))
    assert (tmp_path / "sub/mine.py.runs").read_text() == "x"


@pytest.mark.parametrize("name", ["gone.py", "no_such_package.module", "./mine", "''"])
def test_a_missing_import_is_named(load, name):
    with pytest.raises(ConfigError, match=r"main.yaml:3: IMPORTS.1: there is no (file|module)"):
        run_imports(load(f"IMPORTS:\n- json\n- {name}"))


def test_a_failure_inside_the_file_is_not_disguised_or_remembered(write, load):
    write("mine.py", "import no_such_package")
    for _ in range(2):
        with pytest.raises(ModuleNotFoundError):
            run_imports(load("IMPORTS: mine.py"))

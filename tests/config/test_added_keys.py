import subprocess
import sys

import pytest

from uniloader import MODELS, CfgNode, ConfigError, add_config, get_cfg
from uniloader.config import added_keys
from uniloader.config.arguments import load_config
from uniloader.config.imports import run_imports
from uniloader.engine.startup import recorded_config
from uniloader.modeling import build_model

KEYS = """
from uniloader import CfgNode, add_config

@add_config
def my_keys(cfg):
    cfg.MY = CfgNode({"ALPHA": 0.5, "BETA": 1, "TAG": "a"})
    cfg.SOLVER.DECAY = 0.9
    cfg.SOLVER.GAMMA = 0.3
"""


def test_a_file_its_bases_and_overrides_set_the_keys_that_an_import_adds(write, load):
    write("keys.py", KEYS)
    write("base.yaml", "MY: {ALPHA: 2}")
    cfg = load("_BASE_: base.yaml\nIMPORTS: [keys.py]\nSOLVER: {DECAY: 0.1}", "MY.TAG", "007")
    assert repr(cfg.MY.to_dict()) == repr({"ALPHA": 2.0, "BETA": 1, "TAG": "007"})
    assert (cfg.SOLVER.DECAY, cfg.SOLVER.GAMMA) == (0.1, 0.3)
    with pytest.raises(ConfigError, match=r"override MY.ALPAH: unknown key. Did you mean ALPHA\?$"):
        cfg.merge_from_list(["MY.ALPAH", "1"])


@pytest.mark.parametrize("name", ["keys_package/keys.py", "keys_package.keys"])
def test_the_defaults_are_there_although_nothing_sets_them(write, load, tmp_path, monkeypatch, name):
    write("keys_package/__init__.py", "")
    write("keys_package/keys.py", KEYS)
    monkeypatch.syspath_prepend(tmp_path)
    assert load(f"IMPORTS: [{name}]").MY.ALPHA == 0.5


def test_imports_may_come_as_an_override_and_reach_the_keys_through_another_file(
    write, tmp_path, monkeypatch
):
    write("far_keys.py", KEYS)
    monkeypatch.syspath_prepend(tmp_path)
    overrides = ["MY.BETA=4", "IMPORTS", f"[{write('near.py', 'import far_keys')}]"]
    cfg = load_config(write("main.yaml", "MY: {ALPHA: 2}"), overrides)
    assert (cfg.MY.ALPHA, cfg.MY.BETA) == (2, 4)


@pytest.mark.parametrize(("gamma", "expected"), [(None, 0.3), (0.7, 0.7)])
def test_keys_that_come_late_leave_the_configs_values_alone(write, gamma, expected):
    cfg = get_cfg()
    cfg.IMPORTS, cfg.SOLVER.GAMMA = [str(write("keys.py", KEYS))], gamma or cfg.SOLVER.GAMMA
    cfg.freeze()
    run_imports(cfg)
    assert (cfg.MY.ALPHA, cfg.SOLVER.GAMMA, cfg.MY.is_frozen()) == (0.5, expected, True)
    again = cfg.clone()
    again.defrost()
    again.SOLVER.GAMMA = 0.1
    run_imports(again)
    assert again.SOLVER.GAMMA == 0.1


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_scripts_keys_load_from_the_saved_config_without_the_script(load, tmp_path, is_declared):
    def add_my_config(cfg):
        cfg.MY = CfgNode({"ALPHA": 0.5})
        cfg.SOLVER.DECAY = 0.9

    if is_declared:
        add_config(add_my_config)
    cfg = get_cfg()
    if not is_declared:
        add_my_config(cfg)
    cfg.merge_from_list(["MY.ALPHA", "2", "OUTPUT_DIR", str(tmp_path)])
    saved = recorded_config(cfg)
    added_keys._adders.clear()
    again = load(saved, "SOLVER.DECAY", "0.1")
    assert (again.MY.ALPHA, again.SOLVER.DECAY) == (2, 0.1)
    assert recorded_config(load(saved)) == saved
    with pytest.raises(ConfigError, match="MY: unknown key.*@add_config"):
        load("MY: {ALPHA: 2}")


def test_keys_under_model_stay_with_any_model_and_reach_one_that_takes_them(load, tmp_path, monkeypatch):
    monkeypatch.setitem(
        MODELS._obj_map, "Mine", lambda root_cfg, depth=0: (depth, root_cfg.MODEL.MY.to_dict())
    )

    @add_config
    def keys(cfg):
        cfg.MODEL.DEPTH, cfg.MODEL.MY = 3, CfgNode({"ALPHA": 0.5, "BETA": 1})

    cfg = load(f"OUTPUT_DIR: {tmp_path}\nMODEL: {{NAME: Mine, MY: {{ALPHA: 2}}}}", "MODEL.MY.BETA=4")
    assert build_model(cfg) == (3, {"ALPHA": 2, "BETA": 4})
    assert build_model(load("MODEL: {NAME: Mine, MY: {ALPHA: 2}}"))[1] == {"ALPHA": 2, "BETA": 1}
    with pytest.raises(ConfigError, match="override MODEL.MY.ALPAH: unknown key. Did you mean ALPHA"):
        load("MODEL: Mine", "MODEL.MY.ALPAH=1")
    with pytest.raises(ConfigError, match="Mine has no option WIDTH"):
        build_model(load("MODEL: {NAME: Mine, WIDTH: 1}"))
    saved = recorded_config(cfg)
    added_keys._adders.clear()
    assert build_model(load(saved)) == build_model(cfg) and recorded_config(load(saved)) == saved


def test_other_imports_wait_until_they_are_needed(write, load):
    write("slow.py", "raise RuntimeError('imported')")
    assert load("IMPORTS: [slow.py, gone.py, no_such.module]", "SEED", "1").SEED == 1


def test_a_mistake_in_an_added_key_shows_without_torch(write):
    write("keys.py", KEYS)
    arguments = ["train", "--config-file", str(write("main.yaml", "IMPORTS: [keys.py]")), "MY.BETA=x"]
    code = f"import sys; from uniloader.cli import main; print(main({arguments}), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (
        "2 False\n",
        "uniloader: override MY.BETA: expected a whole number, got 'x'.\n",
    )

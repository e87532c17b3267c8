import pytest
import torch

from uniloader import get_cfg
from uniloader.demo import write_demo
from uniloader.modeling import build_model


@pytest.fixture(scope="session")
def demo_file(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("demo"), train_size=6, test_size=4)


@pytest.fixture
def make_cfg(demo_file):
    """The tiny demo's config with the default model, just the named tasks, and further keys merged in."""

    def make(*tasks, **keys):
        cfg = get_cfg()
        cfg.merge_from_file(demo_file)
        cfg.MODEL = get_cfg().MODEL
        dropped = {name: None for name in cfg.TASKS if tasks and name not in tasks}
        cfg.merge_from_other_cfg({"DATALOADER": {"NUM_WORKERS": 0}, "TASKS": dropped})
        cfg.merge_from_other_cfg(keys)
        return cfg

    return make


@pytest.fixture
def make_model(make_cfg):
    def make(*tasks, **keys):
        torch.manual_seed(0)
        return build_model(make_cfg(*tasks, **keys))

    return make

import sys

import pytest

from tests.docs.pages import ROOT
from uniloader import config


@pytest.fixture(autouse=True)
def forget_examples(monkeypatch):
    """What an example registers or sets is gone after its test."""
    for registry in vars(config).values():
        if isinstance(registry, config.Registry):
            monkeypatch.setattr(registry, "_obj_map", dict(registry._obj_map))
    yield
    for name, module in list(sys.modules.items()):  # or IMPORTS would not register it again
        if getattr(module, "__dict__", {}).get("__file__") == str(ROOT / "examples/counting/counting.py"):
            del sys.modules[name]

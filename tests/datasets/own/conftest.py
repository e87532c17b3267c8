import pytest

from tests.datasets.own.data import write_folder
from uniloader import DATASETS


@pytest.fixture(autouse=True)
def own_registrations(monkeypatch):
    monkeypatch.setattr(DATASETS, "_obj_map", dict(DATASETS._obj_map))
    monkeypatch.setattr(DATASETS, "thing_classes", dict(DATASETS.thing_classes))


@pytest.fixture
def photos(tmp_path):
    return write_folder(tmp_path / "photos")

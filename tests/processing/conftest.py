import pytest


@pytest.fixture(autouse=True)
def no_earlier_warnings(monkeypatch):
    monkeypatch.setattr("uniloader.utils.first_warning._given", set())

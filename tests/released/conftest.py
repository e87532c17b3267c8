import pytest

from tests.released.drawing import draw_all


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    return draw_all(tmp_path_factory.mktemp("drawn"))

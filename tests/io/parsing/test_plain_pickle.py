import os
import pickle

import pytest

from uniloader.io.parsing.plain_pickle import load_plain
from uniloader.utils.errors import DataError


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "data.p").write_bytes(content)
        return load_plain(str(tmp_path / "data.p"))

    return load


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_plain_data_loads(load, protocol):
    value = [{"é": (1, 2.5, None, True), 3: {4}, "b": [b"\xff", b""]}, frozenset("a"), 2**70]
    assert load(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("text", [b"caf\\xe9", b"caf\\xc3\\xa9"])
def test_byte_strings_of_python_2_become_text(load, text):
    assert load(b"(lp0\nS'" + text + b"'\np1\na.") == ["café"]


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_nothing_is_called(load, tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(DataError, match=r"data.p: this pickle holds \w+.mkdir"):
        load(pickle.dumps([MakesFolder()], protocol))
    assert not (tmp_path / "made").exists()


def test_a_constructor_is_not_data(load):
    with pytest.raises(DataError, match="holds a function"):
        load(pickle.dumps({"kind": [set]}))


@pytest.mark.parametrize("content", [b"", b"[1, 2]", pickle.dumps(list(range(99)))[:-9]])
def test_a_damaged_file_is_named(load, content):
    with pytest.raises(DataError, match="data.p: not readable as a pickle"):
        load(content)

import pytest

from uniloader.utils.atomic import atomic_path, write_text


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "new/folder/a.txt"
    write_text(path, "größe")
    with atomic_path(path) as temporary:
        temporary.write_text("new")
        assert path.read_bytes() == "größe".encode()
    assert path.read_text() == "new"
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupted_write_leaves_no_trace(tmp_path):
    path = tmp_path / "a.txt"
    write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_two_writers_do_not_mix(tmp_path):
    with atomic_path(tmp_path / "a") as last, atomic_path(tmp_path / "a") as first:
        last.write_text("last")
        first.write_text("first")
    assert (tmp_path / "a").read_text() == "last"

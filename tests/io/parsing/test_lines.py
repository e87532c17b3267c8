import gzip

import pytest

from uniloader import DataError
from uniloader.io.parsing import lines

TEXT = "café “one”\n\n \t\ntwo\u2028halves\n"


def read(tmp_path, data):
    (tmp_path / "x.txt").write_bytes(data)
    return list(lines.read_lines(str(tmp_path / "x.txt")))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", [TEXT, TEXT[:-1], TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r")])
def test_every_way_of_saving_gives_the_same_lines(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == [(1, "café “one”"), (4, "two\u2028halves")]


def test_joined_files_lose_every_byte_order_mark(tmp_path):
    assert read(tmp_path, "a\n".encode("utf-8-sig") * 2) == [(1, "a"), (2, "a")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\nb\ncafé\n".encode("cp1252"), "x.txt, line 3: the text is not valid UTF-8"),
        ("abc".encode("utf-16")[:-1], "not valid UTF-16"),
        ("abc".encode("utf-16-le"), "UTF-16 with no byte order mark"),
        (gzip.compress(b"abc", mtime=0), "gzip"),
    ],
)
def test_what_is_not_text_is_refused_with_its_cause(tmp_path, data, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, data)


def test_the_line_limit(tmp_path):
    assert len(read(tmp_path, b"a" * lines.MAX_LINE_LENGTH)[0][1]) == lines.MAX_LINE_LENGTH
    with pytest.raises(DataError, match="line 2: .* limit of 16,777,216"):
        read(tmp_path, b"ok\n" + b"a" * (lines.MAX_LINE_LENGTH + 1))

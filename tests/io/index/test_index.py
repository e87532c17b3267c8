import errno
import fcntl
import functools
import multiprocessing
import os
import pickle
import shutil
import signal
import threading
import time

import pyarrow as pa
import pytest

from uniloader.io.index import open_index
from uniloader.io.storage import block_file, index_cache
from uniloader.io.storage.concurrency import ordered_map
from uniloader.io.storage.public_names import untagged
from uniloader.utils import notes
from uniloader.utils.credentials import redact
from uniloader.utils.errors import ResourceError

FORK = multiprocessing.get_context("fork")


def index_of(source, on_parse=lambda: None):
    def parse():
        yield from ({"line": line} for line in source.read_text().split())
        on_parse()

    return open_index("lines-1", pa.schema({"line": pa.string()}), parse, sources=[str(source)])


def lines(index):
    return [index[i]["line"] for i in range(len(index))]


def test_four_cold_processes_publish_one_index(tmp_path, private_cache):
    (source := tmp_path / "a.txt").write_text("a b c")
    barrier, results, builds = FORK.Barrier(4), FORK.SimpleQueue(), FORK.Value("i", 0)

    def count_build():
        with builds.get_lock():
            builds.value += 1
        time.sleep(0.2)

    def start():
        barrier.wait()
        results.put(lines(index_of(source, count_build)))

    processes = [FORK.Process(target=start) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert [results.get() for _ in processes] == [["a", "b", "c"]] * 4
    assert builds.value == 1
    assert len(list(private_cache.rglob("*.arrow"))) == 1


def test_an_edit_rebuilds_even_with_the_old_size_and_time(tmp_path):
    (source := tmp_path / "a.txt").write_text("a b")
    before, status = index_of(source), source.stat()
    time.sleep(0.02)
    source.write_text("a c")
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = pickle.loads(pickle.dumps(index_of(source)))
    assert (lines(before), lines(after)) == (["a", "b"], ["a", "c"])
    assert before.digest != after.digest


def test_a_killed_builder_and_a_damaged_index_are_made_good(tmp_path, private_cache):
    (source := tmp_path / "a.txt").write_text("a b")
    builder = FORK.Process(target=index_of, args=(source, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    builder.start()
    builder.join()
    assert list(private_cache.rglob("*.partial"))
    assert lines(index_of(source)) == ["a", "b"]
    assert not list(private_cache.rglob("*.partial"))
    (path,) = private_cache.rglob("*.arrow")
    path.write_bytes(path.read_bytes()[:40])
    assert lines(index_of(source)) == ["a", "b"]


def test_only_keys_that_would_be_equal_get_a_tag():
    keys = [
        f"http://ann:hunter2@h/{path}" for path in ("i?imageKey=11", "i?imageKey=22", "a?sig=x", "a?sig=x")
    ]
    for _ in range(2):  # cold, then warm
        with notes.collected() as made:
            index = open_index("keys-1", pa.schema({"key": pa.string()}), lambda: ({"key": k} for k in keys))
        first, second, *others = map(index.public_name, keys)
        assert first != second
        assert others == ["http://h/a?sig=***"] * 2
        assert (redact(first), untagged(first)) == (first, "http://h/i?imageKey=***")
        assert [entry.kind for entry in made] == ["correction"]


def test_notes_come_in_order_from_threads_and_again_when_warm():
    second_is_done, runs = threading.Event(), []

    def scan(number):
        assert number or second_is_done.wait(10)
        notes.note(f"shard {number}", warn=bool(number))
        second_is_done.set()
        runs.append(number)
        return {"shard": number}

    for _ in range(2):
        with notes.collected() as made:
            open_index("notes-1", pa.schema({"shard": pa.int32()}), lambda: ordered_map(scan, [0, 1], True))
        assert made == [notes.Note("shard 0", "choice"), notes.Note("shard 1", "warning")]
    assert runs == [1, 0]


WORDS = [f"word{number:05d}" for number in range(600)]


def numbered_lines(source):
    return [{"line": line, "number": number} for number, line in enumerate(source.read_text().split())]


def open_words(source):
    schema = pa.schema({"line": pa.string(), "number": pa.int64()})
    return open_index("words-1", schema, functools.partial(numbered_lines, source), sources=[str(source)])


@pytest.fixture
def words(tmp_path, private_cache, monkeypatch):
    """An index of many blocks, its file and its source."""
    monkeypatch.setattr(block_file, "_BLOCK_BYTES", 512)
    (source := tmp_path / "words.txt").write_text(" ".join(WORDS))
    return open_words(source), next(private_cache.rglob("*.arrow")), source


DAMAGES = {
    "bit": lambda data: data.replace(b"word00300", b"word00301"),
    "page": lambda data: data[:4096] + bytes(4096) + data[8192:],
    "directory": lambda data: data[:-200] + b"\xff" + data[-199:],
    "cut": lambda data: data[:5000],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("when", ["open", "unpickled", "between runs"])
@pytest.mark.parametrize("damage", [*DAMAGES, "another index", "no folder"])
def test_damage_never_becomes_a_row_and_is_mended(words, private_cache, tmp_path, damage, when):
    index, path, source = words
    whole, pickled = path.read_bytes(), pickle.dumps(index)
    if damage == "no folder":
        shutil.rmtree(private_cache)
    elif damage == "another index":
        (other := tmp_path / "other.txt").write_text(" ".join(reversed(WORDS)))
        path.write_bytes(path.with_stem(open_words(other).version).read_bytes())
    else:
        path.write_bytes(DAMAGES[damage](whole))
    if when != "open":
        block_file._opened.cache_clear()  # as in a new process
        index = pickle.loads(pickled) if when == "unpickled" else open_words(source)
    assert lines(index) == WORDS
    assert lines(open_words(source)) == WORDS
    assert path.read_bytes() == whole


def test_an_index_is_not_rebuilt_from_another_source_in_mid_run(words):
    index, path, source = words
    source.write_text(" ".join(reversed(WORDS)))
    path.write_bytes(b"")
    with pytest.raises(ResourceError, match=f"{path.name}.*words.txt now gives other rows. Start or resume"):
        index[0]
    assert lines(open_words(source)) == WORDS[::-1]


def test_a_parser_that_cannot_be_pickled_is_run_by_the_parent(tmp_path, private_cache):
    (source := tmp_path / "a.txt").write_text("a b")
    index = index_of(source)
    shutil.rmtree(private_cache)
    copy = pickle.loads(pickle.dumps(index))
    block_file._opened.cache_clear()  # as in a new process
    next(private_cache.rglob("*.arrow")).write_bytes(b"")
    with pytest.raises(ResourceError, match="could not be passed to this process. Start or resume"):
        copy[0]
    assert lines(index_of(source)) == ["a", "b"]


@pytest.mark.parametrize("few_blocks", [4, 1000])
def test_a_column_and_the_table_are_checked_too(words, private_cache, monkeypatch, few_blocks):
    monkeypatch.setattr(index_cache, "_FEW_BLOCKS", few_blocks)
    for _ in range(2):
        assert words[0].column("line").to_pylist() == WORDS
        for path in private_cache.rglob("*.arrow"):
            path.write_bytes(DAMAGES["bit"](path.read_bytes()))
    assert words[0].table.to_pydict() == {"line": WORDS, "number": list(range(600))}


@pytest.mark.parametrize("locks", ["hold per node", "are refused"])
def test_two_builders_need_no_lock(tmp_path, private_cache, monkeypatch, locks):
    def flock(*arguments):
        if locks == "are refused":
            raise OSError(errno.ENOSYS, "Function not implemented")

    def another_node_builds():
        monkeypatch.setattr("socket.gethostname", lambda: "another")
        monkeypatch.setattr("uniloader.utils.atomic._is_running", lambda process: False)
        assert lines(index_of(source)) == ["a", "b"]

    monkeypatch.setattr(fcntl, "flock", flock)
    (source := tmp_path / "a.txt").write_text("a b")
    assert lines(index_of(source, another_node_builds)) == ["a", "b"]
    assert not list(private_cache.rglob("*.partial"))


def test_a_source_that_changes_while_it_is_parsed_gives_no_index(tmp_path, private_cache):
    (source := tmp_path / "a.txt").write_text("a b")
    with pytest.raises(ResourceError, match="a.txt has been changed"):
        index_of(source, lambda: source.write_text("a b c"))
    assert not list(private_cache.rglob("*.arrow"))


def test_an_unpickled_index_rebuilds_the_one_that_it_is_made_from(words, private_cache):
    derived = open_index("copy-1", words[0].schema, words[0].batches)
    pickled = pickle.dumps(derived)
    shutil.rmtree(private_cache)
    block_file._opened.cache_clear()  # as in a new process
    assert lines(pickle.loads(pickled)) == WORDS

"""CPU time and peak memory of listing a large tar and a large zip: our readers and the standard library's.

Each reader runs in a new process, and puts every member's name, offset and size into a sorted Arrow table, as
an archive's index does. `tarfile` streams: it keeps no member, and so cannot resolve hard links as ours does.
`zipfile` has no such mode. There are two tars: one with plain ustar headers, and one with a pax header before
each member, as in WebDataset shards whose writer gave `tarfile` a time with a fraction.

It needs Linux, and 2.1 GB of disk by default.
"""

import argparse
import multiprocessing
import re
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pyarrow as pa

from uniloader.io.storage.index_cache import table_of
from uniloader.io.storage.tar_format import tar_members
from uniloader.io.storage.zip_format import zip_members

Members = Iterator[tuple[str, int, int]]

SCHEMA = pa.schema({"name": pa.large_string(), "offset": pa.int64(), "size": pa.int64()})
CONTENT = b"pixels"
MB = 1e6


def names(count: int) -> Iterator[str]:
    return (f"train/{number // 1000:04d}/{number:09d}.jpg" for number in range(count))


def write_tar(dialect: int, path: Path, count: int) -> None:
    with path.open("wb") as file:
        for name in names(count):
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(CONTENT), 1_700_000_000.5
            file.write(info.tobuf(dialect) + CONTENT.ljust(tarfile.BLOCKSIZE, b"\0"))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def write_zip(path: Path, count: int) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name in names(count):
            archive.writestr(name, CONTENT)


def our_tar(path: Path) -> Members:
    with path.open("rb") as file:
        yield from (member[:3] for member in tar_members(file, str(path)))


def standard_tar(path: Path) -> Members:
    with tarfile.open(path, "r:") as archive:
        while (member := archive.next()) is not None:
            archive.members.clear()
            if member.isfile():
                yield member.name, member.offset_data, member.size


def our_zip(path: Path) -> Members:
    with path.open("rb") as file:
        yield from (member[:3] for member in zip_members(file, str(path)))


def standard_zip(path: Path) -> Members:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        archive.NameToInfo.clear()
        while members:  # each is freed once it has been used
            if not (member := members.pop()).is_dir():
                yield member.filename, member.header_offset, member.file_size


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def sorted_table(members: Members) -> pa.Table:
    return table_of(members, SCHEMA).sort_by("name").combine_chunks()


def measure(reader: Callable[[Path], Members], path: Path) -> tuple[float, int, int]:
    """CPU seconds, the growth of peak memory in bytes, and a checksum of what was found."""
    sorted_table(iter([("loads Arrow's kernels", 0, 0)]))
    before, start = memory("VmRSS"), time.process_time()
    table = sorted_table(reader(path))
    seconds, peak = time.process_time() - start, memory("VmHWM") - before
    return seconds, peak, zlib.crc32(table.to_batches()[0].serialize())


def in_new_process(reader: Callable[[Path], Members], path: Path) -> tuple[float, int, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, reader, path).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3, help="each reader's best round counts")
    args = parser.parse_args()
    formats = [
        ("ustar", partial(write_tar, tarfile.USTAR_FORMAT), our_tar, standard_tar),
        ("pax tar", partial(write_tar, tarfile.PAX_FORMAT), our_tar, standard_tar),
        ("zip", write_zip, our_zip, standard_zip),
    ]
    for kind, write, *readers in formats:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "archive"), args.members)
            rounds = [[in_new_process(reader, path) for reader in readers] for _ in range(args.rounds)]
        if len({checksum for results in rounds for *_, checksum in results}) > 1:
            raise SystemExit(f"The readers disagree about the {kind}'s members.")
        print(f"{f'{kind}, {args.members:,} members':<28}{'ours':>8}{'library':>10}{'ratio':>8}")
        for column, (label, unit) in enumerate([("CPU time, s", 1), ("Peak memory, MB", MB)]):
            ours, standard = (min(results[side][column] for results in rounds) / unit for side in (0, 1))
            print(f"  {label:<26}{ours:8.1f}{standard:10.1f}{standard / ours:8.2f}")


if __name__ == "__main__":
    main()

"""Files that are either whole or absent."""

import glob
import os
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"

_ABANDONED_SECONDS = 24 * 3600


@contextmanager
def atomic_path(path: str | Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to; it replaces `path` once the block has ended well.

    Unless it is `durable`, the disk is not waited for, so a power cut may leave the file damaged.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}-{_host()}-{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield temporary
        if durable:
            with open(temporary, "rb") as written:
                os.fsync(written.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_abandoned(path: Path) -> None:
    """Delete what killed writers of `path` have left. Another node's file must have lain still for a day."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*{PARTIAL_SUFFIX}"):
        host, _, process = partial.stem.rpartition("-")
        with suppress(FileNotFoundError):  # its writer has just finished
            is_old = time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS
            if is_old or (host.endswith(f"-{_host()}") and not _is_running(int(process))):
                partial.unlink()


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def write_text(path: str | Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")

"""Settings of a child process that only the C library can make."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends, even in the middle of native code."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def keep_freed_memory() -> None:
    """Stop glibc from handing each batch's memory back to the kernel, only to fault it in again."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "mallopt"):
        library.mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        library.mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)

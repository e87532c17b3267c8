"""What this process is doing to which sample, kept where a parent can read it after a crash or a hang."""

import ctypes
import time

NO_SAMPLE = -1

_KEY_BYTES = 512


class Board(ctypes.Structure):
    """Plain memory, so that it can be shared."""

    _fields_ = (
        ("index", ctypes.c_int64),
        ("key", ctypes.c_char * _KEY_BYTES),
        ("stage", ctypes.c_char * 16),
        ("last_progress", ctypes.c_double),
    )


_board = Board()


def post_to(board: Board) -> None:
    """Keep this process's activity in `board` from now on."""
    global _board
    _board = board


def turn_to(index: int, key: str = "") -> None:
    """Begin work on the sample at `index` of its dataset, or on `NO_SAMPLE`."""
    still_alive()
    _board.index, _board.key = index, key.encode(errors="replace")[:_KEY_BYTES]


def enter(stage: str) -> None:
    """Begin a stage of the work, such as read or decode. The empty stage is idle."""
    still_alive()
    _board.stage = stage.encode()


def still_alive() -> None:
    """Call this while waiting on purpose, as for a store that is down, so as not to be taken for hung."""
    _board.last_progress = time.monotonic()

"""What this process is doing to which sample, kept where a parent can read it after a crash or a hang."""

import time
from collections.abc import MutableSequence

STAGES = ("idle", "sample", "read", "decode", "transform", "encode", "collate")
NO_SAMPLE = -1

_board: MutableSequence[int] = [NO_SAMPLE, 0, 0]


def post_to(board: MutableSequence[int]) -> None:
    """Keep (dataset index, stage, nanosecond of the last progress) in `board` from now on."""
    global _board
    _board = board


def enter(stage: str, index: int | None = None) -> None:
    """Begin a stage, on the sample `index` or else on the same one as before."""
    still_alive()
    if index is not None:
        _board[0] = index
    _board[1] = STAGES.index(stage)


def still_alive() -> None:
    """Call this while waiting on purpose, as for a store that is down, so as not to be taken for hung."""
    _board[2] = time.monotonic_ns()

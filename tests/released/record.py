"""Rewrites the expected values from whichever uniloader is imported. Give it a release, never work in hand:

    git worktree add ../release aeb6b34
    PYTHONPATH=../release .venv/bin/python tests/released/record.py [PART ...]

A part is the stem of a file in `expected/`; by default all are written. After adding a case, record its part
and see in the diff that the other cases stayed. The part `files` writes `stored/` anew, and only if named.

A test that fails in this folder shows a broken promise: mend the code, and leave the values alone.
"""

import sys
import tempfile
from pathlib import Path

import uniloader

# Only now, or this checkout's uniloader would be found before the release's.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.released import own_loaders, stored_files, stored_run
from tests.released.drawing import draw_all
from tests.released.streams import CASES, Stream
from tests.released.summary import write_expected


def registered():
    return {
        kind: sorted(
            name for name, part in getattr(uniloader, kind) if part.__module__.startswith("uniloader.")
        )
        for kind in ("TASKS", "SAMPLERS", "MIXERS", "TRANSFORMS", "CACHES")
    }


def with_state(delivered, state, portable=True):
    return {**delivered, "state": state} if portable else delivered


def entries_of(part, data, scratch):
    if part == "registered":
        return registered()
    if part == "run":
        folders = (Path(tempfile.mkdtemp(dir=scratch)) for _ in stored_run.USES)
        return {name: use(stored_run.unpacked(data, next(folders))) for name, use in stored_run.USES.items()}
    if part == "own_loaders":
        return {name: with_state(*own_loaders.delivered(name)) for name in own_loaders.PROGRAMS}
    streams = {
        name: Stream(case, data, Path(tempfile.mkdtemp(dir=scratch))) for name, case in CASES[part].items()
    }
    return {name: with_state(*s.delivered(), s.case.get("portable", True)) for name, s in streams.items()}


def main(parts):
    print(f"Recording from {Path(uniloader.__file__).parent}")
    with tempfile.TemporaryDirectory() as scratch:
        data = draw_all(Path(scratch).resolve() / "data")
        for part in parts or ["registered", "own_loaders", "run", *CASES]:
            if part == "files":
                stored_files.write_all(data, Path(tempfile.mkdtemp(dir=data.parent)))
            else:
                write_expected(part, entries_of(part, data, scratch))


if __name__ == "__main__":
    main(sys.argv[1:])

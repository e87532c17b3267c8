"""Peak memory while indexing a JSON list of conversations, as large as LLaVA-1.5's mixture.

The index is built in a new process. It needs Linux, and 2 GB of disk by default.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from large_index import MB, in_new_process, status_bytes

from uniloader.datasets import Conversations

LIMIT_MB = 1000
EXCHANGES = 5
ANSWER = "The café by the sea has %d tables, and a waiter in a white apron carries two cups to one of them. "


def write_rows(path: Path, rows: int) -> None:
    """Rows of 1.6 kB in LLaVA's form. One in 16 is text only, and one in 100 repeats an id."""
    with path.open("w") as file:
        for row in range(rows):
            media = {"image": f"coco/train2017/{row:012d}.jpg"} if row % 16 else {}
            turns = []
            for number in range(EXCHANGES):
                marker = "<image>\n" if media and not number else ""
                turns.append({"from": "human", "value": f"{marker}What is at place {number}?"})
                turns.append({"from": "gpt", "value": (ANSWER % row * 2).strip()})
            entry = {"id": f"{row - (row % 100 == 1):012d}", **media, "conversations": turns}
            file.write(("," if row else "[") + json.dumps(entry) + "\n")
        file.write("]")


def cold_start(path: Path) -> tuple[float, int]:
    """The number of records, and the process's peak memory, imports included."""
    dataset = Conversations(str(path))
    assert len(dataset[-1].messages or ()) == 2 * EXCHANGES
    return len(dataset), status_bytes(os.getpid(), "VmHWM")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=665_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["UNILOADER_CACHE"] = f"{folder}/cache"
        small, large = Path(folder, "small.json"), Path(folder, "large.json")
        write_rows(small, 1)
        write_rows(large, args.rows)
        size = large.stat().st_size
        _, floor = in_new_process(cold_start, small)
        records, peak = in_new_process(cold_start, large)
    is_met = records == args.rows and peak / MB <= LIMIT_MB
    print(f"{records:,} records from {size / MB:,.0f} MB")
    print(f"Peak memory: {peak / MB:.0f} MB, and {floor / MB:.0f} MB for one row")
    print(f"Limit {LIMIT_MB} MB: {'met' if is_met else 'MISSED'}")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())

"""The share of real tokens in packed rows, in padded batches, and in the rows of TRL's packer.

python benchmarks/packing/fill.py --data FOLDER

"Of the rows" divides by rows x MAX_TOKENS, and "of the tensors" by what the model gets: batches that are
padded to their longest row. "Again" is the share of a record's companions that it also has in the next pass.
"""

import importlib.util
import itertools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mixture import (
    PACK,
    PADDED_BATCH_SIZE,
    chat_config,
    conversations,
    parser_with_data,
    processors,
    stream_of,
    verdict,
    write_dataset,
)
from numpy.typing import NDArray

Row = list[int]
Pass = list[list[Row]]

GOAL = 0.98
GOAL_IS_FOR = ("SmolVLM, no splitting", "Qwen2.5-VL")
ROWS_PER_BATCH = (1, 8)
WITHOUT_TRL = """TRL is left out, as it is not installed. It needs `datasets`, and then:
    pip install --no-deps --target SCRATCH trl
    PYTHONPATH=SCRATCH python benchmarks/packing/fill.py --data FOLDER"""


def our_passes(schedule: Any, count: int) -> list[Pass]:
    size = schedule.batches_per_pass
    batches = [
        [[visit.dataset_index for visit in row] for row in schedule.rows(0, number)]
        for number in range(count * size)
    ]
    return [batches[start : start + size] for start in range(0, len(batches), size)]


def trl_rows(tokens: NDArray[np.int32]) -> list[Row]:
    import datasets
    import trl

    datasets.disable_progress_bars()
    # Each token is the number of its record, so that the rows tell whom they hold.
    dataset = datasets.Dataset.from_dict(
        {"input_ids": [[n] * size for n, size in enumerate(tokens.tolist())]}
    )
    packed = trl.pack_dataset(dataset, PACK["MAX_TOKENS"], strategy="bfd")
    return [list(dict.fromkeys(row)) for row in packed["input_ids"]]


def shuffled_passes(rows: Sequence[Row], batch_size: int, count: int) -> list[Pass]:
    """TRL packs once, and its trainer shuffles those rows."""
    orders = (np.random.default_rng(seed).permutation(len(rows)) for seed in range(count))
    return [
        [[rows[n] for n in order[start : start + batch_size]] for start in range(0, len(rows), batch_size)]
        for order in orders
    ]


def companions(batches: Pass) -> set[tuple[int, int]]:
    return {pair for batch in batches for row in batch for pair in itertools.permutations(row, 2)}


def report(name: str, passes: Sequence[Pass], tokens: NDArray[np.int32], is_packed: bool = True) -> float:
    """Print a line of the table, and return the share of the rows or, without packing, of the tensors."""
    batches = [[int(tokens[row].sum()) for row in batch] for batches in passes for batch in batches]
    real, rows = sum(map(sum, batches)), sum(map(len, batches))
    of_tensors = real / sum(len(batch) * max(batch) for batch in batches)
    if not is_packed:
        print(f"  {name:34}{'':19}{of_tensors:16.1%}")
        return of_tensors
    for own in passes:
        assert sorted(n for batch in own for row in batch for n in row) == list(range(len(tokens)))
    pairs = [*map(companions, passes)]
    again = np.mean([len(first & second) / len(first) for first, second in itertools.pairwise(pairs)])
    of_rows = real / (rows * PACK["MAX_TOKENS"])
    print(f"  {name:34}{rows // len(passes):6}{of_rows:13.1%}{of_tensors:16.1%}{again:8.1%}")
    return of_rows


def main() -> int:
    parser = parser_with_data(__doc__)
    parser.add_argument("--passes", type=int, default=10)
    args = parser.parse_args()
    if args.passes < 2:
        parser.error("--passes must be at least 2, to compare a pass with the next")
    if not (has_trl := importlib.util.find_spec("trl") is not None):
        print(WITHOUT_TRL)
    print(
        f"Rows of {PACK['MAX_TOKENS']:,} tokens and at most {PACK['MAX_IMAGES']} images, {args.passes} passes"
    )
    fills = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        dataset = write_dataset(folder / "mixture.jsonl", conversations(args.data), args.data)
        for name, processor in processors(args.data).items():
            streams = {
                size: stream_of(chat_config(folder, dataset, processor, PACK=PACK, BATCH_SIZE=size))
                for size in ROWS_PER_BATCH
            }
            tokens = streams[1].lengths.tokens
            print(f"\n{name}: {tokens.mean():.0f} tokens a conversation, at most {tokens.max():,}")
            print(f"{'':36}  rows  of the rows  of the tensors   again")
            for size, stream in streams.items():
                passes = our_passes(stream.schedule, args.passes)
                fills[name, size] = report(f"uniloader, batches of {size}", passes, tokens)
            if has_trl:
                rows = trl_rows(tokens)
                for size in ROWS_PER_BATCH:
                    report(f"TRL, batches of {size}", shuffled_passes(rows, size, args.passes), tokens)
            for sampler in ("ShuffleSampler", "LengthGroupSampler"):
                cfg = chat_config(folder, dataset, processor, SAMPLER=sampler, BATCH_SIZE=PADDED_BATCH_SIZE)
                passes = our_passes(stream_of(cfg).schedule, args.passes)
                report(f"padded, {PADDED_BATCH_SIZE}, {sampler}", passes, tokens, is_packed=False)
    goal = f"\n{GOAL:.0%} of the rows, in batches of 1, for {' and '.join(GOAL_IS_FOR)}"
    return verdict(goal, all(fills[name, 1] >= GOAL for name in GOAL_IS_FOR))


if __name__ == "__main__":
    sys.exit(main())

"""Matching training images' hashes against test images', as `uniloader check --leaks` does."""

import argparse
import time

import numpy as np

from uniloader.inspection.check.similarity import MAX_DISTANCE, HashIndex, bit_counts
from uniloader.loader.workers.chunks import CHUNK_SIZE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=int, default=1_000_000)
    parser.add_argument("--test", type=int, default=50_000)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    train, test = (rng.integers(2**64, size=size, dtype=np.uint64) for size in (args.train, args.test))
    planted = min(1000, args.train, args.test)
    for row in range(planted):
        flipped = rng.choice(64, row % (MAX_DISTANCE + 1), replace=False)
        train[row] = int(test[row]) ^ sum(1 << int(bit) for bit in flipped)

    started = time.perf_counter()
    index, pairs = HashIndex(test), set()
    for first in range(0, args.train, CHUNK_SIZE):
        found = index.near(train[first : first + CHUNK_SIZE]).tolist()
        pairs.update((first + query, row) for query, row in found)
    indexed = time.perf_counter() - started

    some = train[:5000]
    started = time.perf_counter()
    expected = {
        (query, int(row))
        for query, value in enumerate(some)
        for row in np.flatnonzero(bit_counts(test ^ value) <= MAX_DISTANCE)
    }
    all_pairs = (time.perf_counter() - started) * args.train / len(some)
    if expected != {pair for pair in pairs if pair[0] < len(some)}:
        raise SystemExit("The index and the comparison of all pairs disagree.")
    print(f"{args.train:,} random hashes against {args.test:,}, within {MAX_DISTANCE} bits: {indexed:.1f} s")
    print(f"Planted pairs found: {sum((row, row) in pairs for row in range(planted))} of {planted}")
    print(
        f"All pairs, scaled up from {len(some):,}: {all_pairs:.1f} s, {all_pairs / indexed:.1f} times as long"
    )


if __name__ == "__main__":
    main()

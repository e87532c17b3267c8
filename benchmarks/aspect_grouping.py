"""How many padded pixels aspect grouping saves on the image sizes of a COCO captions file.

python benchmarks/aspect_grouping.py captions_val2017.json
"""

import argparse
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from uniloader.datasets.captions.coco import CocoCaptions
from uniloader.samplers.aspect_group import AspectGroupSampler
from uniloader.utils.keyed import Permutation, draw_key, keyed_rng


def padding(sizes: NDArray[np.float64], order: Sequence[int], batch_size: int) -> float:
    """The padded pixels for each pixel of an image, over the whole batches of one pass."""
    batches = sizes[order[: len(order) - len(order) % batch_size]].reshape(-1, batch_size, 2)
    return float(batches.max(axis=1).prod(axis=1).sum() * batch_size / batches.prod(axis=2).sum() - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations")
    parser.add_argument("--short-side", type=int, default=600)
    parser.add_argument("--max-side", type=int, default=1000)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[2, 4, 8, 16, 32, 64])
    parser.add_argument("--passes", type=int, default=5)
    args = parser.parse_args()

    dataset = CocoCaptions(args.annotations)
    stored = np.array([dataset[i].size for i in range(len(dataset))], np.float64)
    scales = np.minimum(args.short_side / stored.min(axis=1), args.max_side / stored.max(axis=1))
    sizes = np.round(stored * scales[:, None])
    print(f"{len(sizes)} images, short side {args.short_side}, long side at most {args.max_side}")
    print("batch  padding, shuffled  padding, grouped  removed")
    for batch_size in args.batch_sizes:
        sampler = AspectGroupSampler(dataset, batch_size)
        plain = grouped = 0.0
        for number in range(args.passes):
            shuffled = Permutation(len(sizes), draw_key(keyed_rng(number)))
            plain += padding(sizes, shuffled, batch_size) / args.passes
            grouped += padding(sizes, sampler.order(number, keyed_rng(number)), batch_size) / args.passes
        print(f"{batch_size:5}  {plain:17.1%}  {grouped:16.1%}  {1 - grouped / plain:7.1%}")


if __name__ == "__main__":
    main()

"""What the way to the GPU adds to a step: a blocking copy, a `DataLoader` that pins, and our loader.

    python benchmarks/transfer.py
    python benchmarks/transfer.py --device cpu --batch-size 8 --steps 5    # only to try this script

The images are in memory, so that the workers stay ahead. Each step normalises its `uint8` batch, multiplies
matrices for a fixed time, and then waits for the result, as a trainer does for its loss. The `DataLoader`s
need about 1 GB of /dev/shm.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from many_workers import OnlyImages
from rich.console import Console
from rich.table import Table
from torch.utils.data import DataLoader

from uniloader import Record, build_train_loader, get_cfg
from uniloader.transforms import Normalize

Batches = Iterator[torch.Tensor]


class Images:
    """One image, over and over, as our records or as a `DataLoader`'s tensors."""

    def __init__(self, side: int, as_records: bool) -> None:
        self.image = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
        self.tensor, self.as_records = torch.from_numpy(self.image).permute(2, 0, 1).contiguous(), as_records

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> Record | torch.Tensor:
        return Record(key=str(index), image=self.image) if self.as_records else self.tensor


def already_there(args: argparse.Namespace) -> Batches:
    pixels, normalize = Images(args.side, False).tensor.repeat(args.batch_size, 1, 1, 1), Normalize()
    pixels = pixels.to(args.device)
    while True:
        yield normalize.on_device(pixels)


def from_a_dataloader(args: argparse.Namespace, pins: bool) -> Batches:
    pins, normalize = pins and args.device.type == "cuda", Normalize()
    for pixels in DataLoader(
        Images(args.side, False), args.batch_size, num_workers=args.workers, pin_memory=pins
    ):
        yield normalize.on_device(pixels.to(args.device, non_blocking=pins))


def from_our_loader(args: argparse.Namespace) -> Batches:
    with tempfile.TemporaryDirectory() as folder:
        cfg, data = get_cfg(), Images(args.side, True)
        cfg.OUTPUT_DIR, cfg.DATALOADER.NUM_WORKERS = folder, args.workers
        task = {
            "TYPE": OnlyImages.__name__,
            "TRAIN": data,
            "BATCH_SIZE": args.batch_size,
            "TRANSFORMS": ["Normalize"],
        }
        cfg.TASKS = {"images": task}
        with build_train_loader(cfg, device=args.device) as loader:
            for _, batch in loader:
                yield batch["images"]


def fixed_load(device: torch.device, seconds: float) -> Callable[[torch.Tensor], float]:
    """A step that takes about so long."""
    matrix = torch.rand((4096, 4096) if device.type == "cuda" else (256, 256), device=device)

    def step(images: torch.Tensor, rounds: int) -> float:
        total = images[:, :, 0, 0].sum()
        for _ in range(rounds):
            total = total + (matrix @ matrix)[0, 0]
        return total.item()

    step(images := torch.ones(1, 1, 1, 1, device=device), 3)
    start = time.perf_counter()
    step(images, 10)
    rounds = max(1, round(10 * seconds / (time.perf_counter() - start)))
    return lambda images: step(images, rounds)


def seconds_per_step(batches: Batches, step: Callable[[torch.Tensor], float], steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        step(next(batches))
    return (time.perf_counter() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--side", type=int, default=336)
    parser.add_argument("--workers", type=int, default=min(4, os.cpu_count() or 1))
    parser.add_argument("--step-seconds", type=float, default=0.03)
    parser.add_argument("--steps", type=int, default=40, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.device.type == "cuda" and not torch.cuda.is_available():
        print("The transfer is not measured, as there is no GPU.")
        return
    contenders = {
        "On the device already": already_there(args),
        "DataLoader, blocking copy": from_a_dataloader(args, pins=False),
        "DataLoader(pin_memory=True)": from_a_dataloader(args, pins=True),
        "uniloader": from_our_loader(args),
    }
    step, times = fixed_load(args.device, args.step_seconds), {name: [] for name in contenders}
    for _ in range(args.rounds + 1):  # the first starts the workers, and pins
        for name, batches in contenders.items():
            times[name].append(seconds_per_step(batches, step, args.steps))
    medians = {name: statistics.median(own[1:]) for name, own in times.items()}
    floor, megabytes = next(iter(medians.values())), args.batch_size * 3 * args.side**2 / 1e6
    device = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device
    table = Table("Batches from", "ms a step", "Added", title=f"{megabytes:.0f} MB a batch, on {device}")
    for name, seconds in medians.items():
        table.add_row(name, f"{1e3 * seconds:.2f}", f"{1e3 * (seconds - floor):+.2f}")
        contenders[name].close()
    Console().print(table)


if __name__ == "__main__":
    main()

"""Clips per second from H.264 files, against TorchCodec in exact mode and against decord.

Every decoder opens the file, and returns the same frames as RGB bytes with a short side of --size, on the
same threads. A peer with two ways to that size is credited with the faster. Decoders take turns, and the
median round counts. "Cold" includes making the index. Peers that cannot be imported are left out; decord may
come from a folder on PYTHONPATH.
"""

import argparse
import importlib
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from uniloader import get_cfg
from uniloader.io.storage.settings import StorageSettings
from uniloader.io.video.clip import VideoFrames
from uniloader.io.video.decoding import Decoding
from uniloader.transforms.temporal import spread

Size = tuple[int, int]
Reader = Callable[[str, list[int], Size, int], Any]

WINDOWS = 4
MAX_MEAN_DIFFERENCE = 8  # of 255: resize filters and chroma differ a little


def ours(path: str, numbers: list[int], size: Size, threads: int) -> Any:
    return np.ascontiguousarray(VideoFrames(path, Decoding(threads=threads)).read(numbers, size))


def torchcodec_own_resize(path: str, numbers: list[int], size: Size, threads: int) -> Any:
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    options = {"seek_mode": "exact", "num_ffmpeg_threads": threads, "transforms": [Resize(size)]}
    return VideoDecoder(path, **options).get_frames_at(numbers).data.permute(0, 2, 3, 1).numpy()


def torchcodec_torch_resize(path: str, numbers: list[int], size: Size, threads: int) -> Any:
    from torchcodec.decoders import VideoDecoder

    frames = VideoDecoder(path, seek_mode="exact", num_ffmpeg_threads=threads).get_frames_at(numbers).data
    frames = torch.nn.functional.interpolate(frames, size, mode="bilinear", antialias=True)
    return frames.permute(0, 2, 3, 1).numpy()


def decord(path: str, numbers: list[int], size: Size, threads: int) -> Any:
    from decord import VideoReader

    return VideoReader(path, height=size[0], width=size[1], num_threads=threads).get_batch(numbers).asnumpy()


def available_peers() -> dict[str, list[Reader]]:
    peers: dict[str, list[Reader]] = {}
    ways = {"torchcodec": [torchcodec_own_resize, torchcodec_torch_resize], "decord": [decord]}
    for name, readers in ways.items():
        try:
            print(name, importlib.import_module(name).__version__)
            peers[name] = list(readers)
        except (ImportError, RuntimeError, OSError) as error:
            print(f"{name} is left out: {str(error).splitlines()[0]}")
    return peers


def use_cache(folder: str) -> None:
    cfg = get_cfg()
    cfg.CACHE_DIR = folder
    StorageSettings.from_config(cfg).make_default()


def agrees(reader: Reader, path: str, clips: list[list[int]], size: Size, threads: int) -> bool:
    """Whether the reader can give these frames at all. It also warms the reader up."""
    try:
        pairs = [(reader(path, clip, size, threads), ours(path, clip, size, threads)) for clip in clips]
    except Exception as error:  # each peer has errors of its own
        print(f"  {reader.__name__} fails on {Path(path).name}: {str(error).splitlines()[0]:.80}")
        return False
    same = all(
        a.shape == b.shape and np.abs(a.astype(int) - b).mean() < MAX_MEAN_DIFFERENCE for a, b in pairs
    )
    if not same:
        print(f"  {reader.__name__} gives other pixels for {Path(path).name}")
    return same


def measure(
    path: str, clips: list[list[int]], peers: dict[str, list[Reader]], args: argparse.Namespace, cache: str
) -> dict[str, float]:
    """Seconds per clip."""
    height, width = VideoFrames(path).size
    size = height * args.size // min(height, width), width * args.size // min(height, width)
    clock = time.process_time if args.clock == "cpu" else time.perf_counter
    entrants = [("warm", ours), ("cold", ours)]
    entrants += [
        (n, r) for n, ways in peers.items() for r in ways if agrees(r, path, clips, size, args.threads)
    ]
    rounds = defaultdict(list)
    for _ in range(args.rounds):
        for name, reader in entrants:
            seconds = 0.0
            for clip in clips:
                use_cache(tempfile.mkdtemp(dir=cache) if name == "cold" else cache)
                start = clock()
                reader(path, clip, size, args.threads)
                seconds += clock() - start
            rounds[name, reader].append(seconds / len(clips))
    use_cache(cache)
    best: dict[str, float] = {}
    for (name, _), seconds_of_rounds in rounds.items():
        best[name] = min(best.get(name, np.inf), statistics.median(seconds_of_rounds))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="the H.264 .mp4 files in them are measured")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu suits a busy machine")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    peers = available_peers()
    with tempfile.TemporaryDirectory() as cache:
        use_cache(cache)
        videos = {
            str(file): VideoFrames(file) for folder in args.folders for file in sorted(folder.glob("*.mp4"))
        }
        counts = {path: len(video) for path, video in videos.items() if video.index.header.codec == "h264"}
        patterns = {
            "8 spread frames": lambda count: [sorted(set(spread(0, count - 1, 8)))],
            "3 consecutive frames": lambda count: [
                [first, first + 1, first + 2]
                for first in ((2 * i + 1) * (count - 2) // (2 * WINDOWS) for i in range(WINDOWS))
            ],
        }
        for pattern, clips_of in patterns.items():
            print(f"\n{pattern}, ms per clip")
            results = []
            for path, count in counts.items():
                results.append(measure(path, clips_of(count), peers, args, cache))
                print(
                    f"{Path(path).name:42}", *(f"{name} {1000 * s:6.1f} " for name, s in results[-1].items())
                )
            for peer in peers:
                shared = [result for result in results if peer in result]
                for state in ("warm", "cold") if shared else ():
                    ratio = statistics.geometric_mean(result[peer] / result[state] for result in shared)
                    print(f"{state}: {ratio:.2f} times {peer}'s clips per second, over {len(shared)} files")


if __name__ == "__main__":
    main()

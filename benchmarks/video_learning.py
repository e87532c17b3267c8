"""Whether the reference model learns from clips what single frames do not show.

It draws videos of a shape that drifts over an image whose edges wrap around, so that no frame betrays the
direction. Retrieval is trained with four frames and with one; the super-resolution head is set against
bicubic enlargement. All scores are on held-out videos.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw

from uniloader import get_cfg
from uniloader.engine import run_config

SIDE, FRAMES = 48, 8
COLOURS = {"red": (230, 50, 40), "green": (50, 200, 70), "blue": (60, 90, 240)}
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "shape", "moves", *COLOURS, *DIRECTIONS]


def draw_video(path: Path, colour: str, direction: str, rng: np.random.Generator) -> None:
    image = Image.new("RGB", (SIDE, SIDE), (int(rng.integers(20, 70)),) * 3)
    draw, extent = ImageDraw.Draw(image), int(rng.integers(12, 20))
    (draw.ellipse, draw.rectangle)[rng.integers(2)]((0, 0, extent, extent), COLOURS[colour])
    start, step = rng.integers(SIDE, size=2), np.array(DIRECTIONS[direction]) * rng.integers(2, 4)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=8, width=SIDE, height=SIDE, options={"crf": "12"})
        stream.codec_context.thread_count = 1
        for number in range(FRAMES):
            pixels = np.roll(np.asarray(image), start + number * step, axis=(0, 1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def draw_split(root: Path, split: str, per_caption: int, rng: np.random.Generator) -> None:
    (root / split).mkdir()
    rows = []
    for copy, colour, direction in itertools.product(range(per_caption), COLOURS, DIRECTIONS):
        name = f"{split}/{colour}-{direction}-{copy}.mp4"
        draw_video(root / name, colour, direction, rng)
        rows.append(f"{name},a {colour} shape moves {direction}\n")
    (root / f"{split}.csv").write_text("image,caption\n" + "".join(rows))


def train(root: Path, name: str, task: dict[str, Any], steps: int, rate: float, seed: int) -> Any:
    settings = {
        "SEED": seed,
        "DATA_ROOT": str(root),
        "CACHE_DIR": str(root / "cache"),
        "OUTPUT_DIR": str(root / name),
        "TOKENIZER": {"PATH": str(root / "tokenizer")},
        "DATALOADER": {"NUM_WORKERS": 0},
        "SOLVER": {"MAX_ITER": steps, "BASE_LR": rate, "WARMUP_ITERS": 20, "CHECKPOINT_PERIOD": 0},
        "TASKS": {"task": task},
    }
    (root / f"{name}.yaml").write_text(json.dumps(settings))
    cfg = get_cfg()
    cfg.merge_from_file(str(root / f"{name}.yaml"))
    return run_config(cfg)["task"]


def retrieval(root: Path, frames: int, steps: int, seed: int) -> float:
    """Text-to-video R@1 in galleries that hold one video of each caption, averaged over the galleries."""
    header, *rows = (root / "val.csv").read_text().splitlines(keepends=True)
    size, galleries = len(COLOURS) * len(DIRECTIONS), {}
    for first in range(0, len(rows), size):
        (root / f"gallery{first}.csv").write_text(header + "".join(rows[first : first + size]))
        galleries[f"val{first}"] = {
            "NAME": "TableCaptions",
            "ANNOTATIONS": f"gallery{first}.csv",
            "IMAGE_ROOT": ".",
        }
    task = {
        "TYPE": "Retrieval",
        "BATCH_SIZE": 16,
        "TRAIN": {"NAME": "TableCaptions", "ANNOTATIONS": "train.csv", "IMAGE_ROOT": "."},
        "TEST": galleries,
        "TRANSFORMS": [{"NAME": "SampleFrames", "NUM_FRAMES": frames}, "Normalize"],
    }
    results = train(root, f"retrieval{frames}", task, steps, 1e-3, seed)
    return float(np.mean([scores["t2i_R@1"] for scores in results.values()]))


def super_resolution(root: Path, steps: int, seed: int) -> dict[str, float]:
    clips = {"NAME": "VideoFolder", "ROOT": ".", "LENGTH": 3}
    task = {"TYPE": "FrameSequence", "BATCH_SIZE": 8, "TRAIN": clips, "TEST": {"val": clips}}
    return train(root, "super_resolution", task, steps, 3e-3, seed)["val"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root, rng = Path(folder), np.random.default_rng(args.seed)
        draw_split(root, "train", 30, rng)
        draw_split(root, "val", 8, rng)
        (root / "tokenizer").mkdir()
        (root / "tokenizer" / "vocab.txt").write_text("\n".join(WORDS))
        recalls = {frames: retrieval(root, frames, args.steps, args.seed) for frames in (4, 1)}
        scores = super_resolution(root, args.steps, args.seed)
    print(f"t2i_R@1: {recalls[4]:.1f} with 4 frames, {recalls[1]:.1f} with 1. Colour alone gives 25.")
    print(f"PSNR: {scores['PSNR']:.2f} dB, against {scores['bicubic_PSNR']:.2f} dB for bicubic.")


if __name__ == "__main__":
    main()

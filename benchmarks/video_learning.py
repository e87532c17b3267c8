"""Whether the reference model learns from clips what single frames do not show.

It draws videos of a shape that drifts over an image whose edges wrap around, so that no frame betrays the
direction. Retrieval is trained with four frames and with one; the super-resolution head is set against
bicubic enlargement; questions on colour and direction are answered at a mask token, and again with the clips
shuffled among them. All scores are on held-out videos.
"""

import argparse
import base64
import io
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
QUESTIONS = {"colour": "what colour is the shape ?", "direction": "which way does the shape go ?"}
PARTS = ("retrieval", "super_resolution", "questions")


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


def write_vocabulary(folder: Path, words: list[str]) -> None:
    folder.mkdir()
    (folder / "vocab.txt").write_text("\n".join(dict.fromkeys(words)))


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


def frame_row(video: Path) -> str:
    """A row of LAVENDER's TSVs: the id, and each frame as a JPEG in base64."""
    cells = [f"{video.parent.name}-{video.stem}"]
    with av.open(str(video)) as container:
        for frame in container.decode(video=0):
            frame.to_image().save(data := io.BytesIO(), "JPEG", quality=95)
            cells.append(base64.b64encode(data.getvalue()).decode())
    return "\t".join(cells) + "\n"


def questions(root: Path, steps: int, seed: int) -> dict[str, float]:
    """Top-1 accuracy on each kind of question, and on `<kind>_shuffled`, which asks it of other clips."""
    videos = {split: sorted((root / split).iterdir()) for split in ("train", "val")}
    (root / "img.tsv").write_text("".join(map(frame_row, videos["train"] + videos["val"])))

    def items(kind: str, split: str) -> list[dict[str, str]]:
        place = list(QUESTIONS).index(kind)  # a video's name begins with its answers
        asked = ((f"{split}-{video.stem}", video.stem.split("-")[place]) for video in videos[split])
        return [{"video": name, "question": QUESTIONS[kind], "answer_text": word} for name, word in asked]

    rng, tests = np.random.default_rng(seed), {}
    for kind in QUESTIONS:
        tests[kind] = held_out = items(kind, "val")
        others = rng.permutation([item["video"] for item in held_out]).tolist()
        tests[f"{kind}_shuffled"] = [{**item, "video": v} for item, v in zip(held_out, others, strict=True)]
    training = [item for kind in QUESTIONS for item in items(kind, "train")]
    (root / "txt.json").write_text(json.dumps({"train": training, **tests}))
    write_vocabulary(root / "question_words", [*WORDS, "answer", ":", *" ".join(QUESTIONS.values()).split()])
    data = {"NAME": "TsvVideoText", "FILES": "img.tsv", "ANNOTATIONS": "txt.json"}
    task = {
        "TYPE": "Vqa",
        "TOKENIZER": {"PATH": "question_words"},
        "BATCH_SIZE": 16,
        "TRAIN": data,
        "TEST": {split: {**data, "SPLIT": split} for split in tests},
        "TRANSFORMS": [{"NAME": "SampleFrames", "NUM_FRAMES": 4}, "Normalize"],
    }
    results = train(root, "questions", task, steps, 1e-3, seed)
    return {split: scores["top1"] for split, scores in results.items()}


def report(part: str, root: Path, steps: int, seed: int) -> str:
    if part == "retrieval":
        recalls = {frames: retrieval(root, frames, steps, seed) for frames in (4, 1)}
        return f"t2i_R@1: {recalls[4]:.1f} with 4 frames, {recalls[1]:.1f} with 1. Colour alone gives 25."
    if part == "super_resolution":
        scores = super_resolution(root, steps, seed)
        return f"PSNR: {scores['PSNR']:.2f} dB, against {scores['bicubic_PSNR']:.2f} dB for bicubic."
    top1 = questions(root, steps, seed)
    return "\n".join(
        f"top1 on {kind}: {top1[kind]:.1f}, against {top1[f'{kind}_shuffled']:.1f} with the clips shuffled."
        for kind in QUESTIONS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root, rng = Path(folder), np.random.default_rng(args.seed)
        draw_split(root, "train", 30, rng)
        draw_split(root, "val", 8, rng)
        write_vocabulary(root / "tokenizer", WORDS)
        reports = [report(part, root, args.steps, args.seed) for part in args.parts]
    print("\n".join(reports))


if __name__ == "__main__":
    main()

"""What the benchmarks of packing share: LLaVA's conversations, the processors, and configs for them."""

import argparse
import itertools
import json
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from uniloader import CfgNode, get_cfg

Result = TypeVar("Result")

TASK = "chat"
PACK = {"MAX_TOKENS": 4096, "MAX_IMAGES": 32}
PADDED_BATCH_SIZE = 16
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
UNSPLIT = "SmolVLM, no splitting"


def parser_with_data(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--data",
        type=lambda text: Path(text).resolve(),
        required=True,
        help="a folder with llava-mix1k/, coco-mini/ and vlm-configs/qwen2.5-vl/",
    )
    return parser


def processors(data: Path) -> dict[str, dict[str, Any]]:
    return {
        UNSPLIT: {"PATH": SMOLVLM, "OPTIONS": {"do_image_splitting": False}},
        "SmolVLM, splitting": {"PATH": SMOLVLM},
        "Qwen2.5-VL": {"PATH": str(data / "vlm-configs/qwen2.5-vl")},
    }


def conversations(data: Path, count: int | None = None) -> list[dict[str, Any]]:
    """The mixture's rows, repeated up to `count`. COCO's pictures stand in for theirs, in turn."""
    with (data / "llava-mix1k/llava_v1_5_mix1k.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    pictures = sorted(data.glob("coco-mini/*2017/*.jpg"))
    return [
        row | {"id": number, "image": str(picture.relative_to(data))}
        for number, row, picture in zip(
            range(count or len(rows)), itertools.cycle(rows), itertools.cycle(pictures), strict=False
        )
    ]


def write_dataset(path: Path, rows: Sequence[dict[str, Any]], data: Path) -> dict[str, str]:
    """Write the `rows` to `path`, and return their entry for a config."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"NAME": "Conversations", "ANNOTATIONS": str(path), "IMAGE_ROOT": str(data)}


def chat_config(
    folder: Path, dataset: dict[str, str], processor: dict[str, Any], workers: int = 0, **task: Any
) -> CfgNode:
    """A config with one task, which has these further keys. It writes only into `folder`."""
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {
            "CACHE_DIR": str(folder / "cache"),
            "OUTPUT_DIR": str(folder / "output"),
            "DATALOADER": {"NUM_WORKERS": workers},
            "PROCESSOR": processor,
            "TASKS": {TASK: {"TYPE": "Chat", "TRAIN": dataset, "BATCH_SIZE": 1, **task}},
        }
    )
    return cfg


def stream_of(cfg: CfgNode) -> Any:
    """The task's `TaskStream`, which has its lengths and its schedule."""
    # Only here, so that a new process can time the import of torch.
    from uniloader.loader.build import build_stream
    from uniloader.loader.run_setup import RunSetup

    return build_stream(RunSetup(cfg).task(TASK))


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def verdict(goal: str, is_met: bool) -> int:
    """Print whether the `goal` is met, and return the exit status."""
    print(f"{goal}: {'met' if is_met else 'MISSED'}")
    return int(not is_met)

"""Conversations a second whose lengths are measured, against decoding each picture and calling the processor.

python benchmarks/packing/lengths.py --data FOLDER

Each measurement has a new process and an empty cache; the files come from the page cache. "With start-up"
counts all from the launch of the process: imports, loading the processor, indexing, the workers and the plan.
"Once loaded" leaves out the imports and the processor, as does the figure for decoding.
"""

import functools
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from mixture import (
    PACK,
    TASK,
    chat_config,
    conversations,
    in_new_process,
    parser_with_data,
    processors,
    verdict,
    write_dataset,
)

GOAL = 1000
ROLES = {"human": "user", "gpt": "assistant"}


class Measured(NamedTuple):
    tokens: list[int]
    started: float
    finished: float


def by_uniloader(dataset: dict[str, str], processor: dict[str, Any], workers: int) -> Measured:
    from uniloader.loader.build import build_stream
    from uniloader.loader.run_setup import RunSetup

    with tempfile.TemporaryDirectory() as scratch:
        cfg = chat_config(Path(scratch), dataset, processor, workers, PACK=PACK)
        setup = RunSetup(cfg).task(TASK)
        assert setup.task is not None  # this loads the processor
        started = time.time()
        lengths = build_stream(setup).lengths
        assert not lengths.faults, lengths.faults[0]
        return Measured(lengths.tokens.tolist(), started, time.time())


def decoded_length(processor: Any, data: Path, row: dict[str, Any]) -> int:
    from PIL import Image

    messages = []
    for turn in row["conversations"]:
        text = turn["value"].replace("<image>\n", "").replace("\n<image>", "")
        content = [{"type": "image"}] * ("<image>" in turn["value"]) + [{"type": "text", "text": text}]
        messages.append({"role": ROLES[turn["from"]], "content": content})
    with Image.open(data / row["image"]) as image:
        inputs = processor(images=[image.convert("RGB")], text=[processor.apply_chat_template(messages)])
    return len(inputs["input_ids"][0])


def by_decoding(data: Path, count: int, spec: dict[str, Any], workers: int) -> Measured:
    from torch.utils.data import DataLoader
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(spec["PATH"], **spec.get("OPTIONS", {}))
    loader = DataLoader(
        conversations(data, count),
        batch_size=None,
        collate_fn=functools.partial(decoded_length, processor, data),
        num_workers=workers,
        multiprocessing_context="fork",  # as uniloader's workers start
    )
    started = time.time()
    return Measured(list(loader), started, time.time())


def main() -> int:
    parser = parser_with_data(__doc__)
    parser.add_argument("--conversations", type=int, default=30_000)
    parser.add_argument("--decoded", type=int, default=300)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    print(f"Per second, with {args.workers} workers, on {args.conversations:,} ({args.decoded} for decoding)")
    print(f"{'':22}  with start-up  once loaded  decoding  times as fast  same length")
    rates = []
    with tempfile.TemporaryDirectory() as scratch:
        rows = conversations(args.data, args.conversations)
        dataset = write_dataset(Path(scratch, "mixture.jsonl"), rows, args.data)
        for name, processor in processors(args.data).items():
            launched = time.time()
            ours = in_new_process(by_uniloader, dataset, processor, args.workers)
            theirs = in_new_process(by_decoding, args.data, args.decoded, processor, args.workers)
            rates.append(len(ours.tokens) / (ours.finished - launched))
            loaded, decoding = (len(own.tokens) / (own.finished - own.started) for own in (ours, theirs))
            same = [one == other for one, other in zip(ours.tokens, theirs.tokens, strict=False)]
            print(
                f"{name:22}  {rates[-1]:13,.0f}  {loaded:11,.0f}  {decoding:8,.0f}  "
                f"{loaded / decoding:13.0f}  {sum(same)} of {len(same)}",
                flush=True,
            )
    return verdict(f"{GOAL:,} a second with start-up", min(rates) >= GOAL)


if __name__ == "__main__":
    sys.exit(main())

"""Packed against padded training of a small model of SmolVLM's architecture, with random weights, on the CPU.

python benchmarks/packing/training.py --data FOLDER [--parts speed loss]

speed: Real tokens per second of CPU time, through forward, backward and AdamW's step, on one thread. By
    default the language model is two layers of the size of SmolVLM-256M's, which has 30. The gain depends on
    the width, as attention over a whole row costs the more, the narrower the model is.
loss: The held-out loss of a narrower model, after the same passes in about as many steps.
"""

import itertools
import math
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from mixture import (
    PADDED_BATCH_SIZE,
    chat_config,
    conversations,
    parser_with_data,
    stream_of,
    verdict,
    write_dataset,
)
from tokenizers import ByteLevelBPETokenizer
from torch.nn import functional

from uniloader import CfgNode, build_train_loader
from uniloader.modeling import check_packing
from uniloader.processing.packed_rows import real_tokens
from uniloader.structures import IGNORE_LABEL, Batch

GOAL = 1.4
HELD_OUT = 100
VOCABULARY = 4096
HEAD_WIDTH = 64
IMAGE_SIDE, PATCH_SIDE, IMAGE_TOKENS = 128, 16, 64
LEARNING_RATE = 3e-3
PACKED_ROWS = 4
SHUFFLED, GROUPED = "padded, shuffled", "padded, by length"
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)


def small_processor(rows: Sequence[dict[str, Any]]) -> Any:
    """SmolVLM's, with small pictures and a small vocabulary that is learnt from the `rows`."""
    special = ["<pad>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    texts = [f"user: assistant: {turn['value']}" for row in rows for turn in row["conversations"]]
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, VOCABULARY, show_progress=False, special_tokens=special)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer,
        pad_token=special[0],
        eos_token=special[1],
        model_input_names=["input_ids", "attention_mask"],
    )
    size = {"longest_edge": IMAGE_SIDE}
    images = transformers.Idefics3ImageProcessor(size=size, max_image_size=size, do_image_splitting=False)
    return transformers.Idefics3Processor(
        images, tokenizer, image_seq_len=IMAGE_TOKENS, chat_template=TEMPLATE
    )


def small_model(tokenizer: Any, width: int, seed: int = 0) -> Any:
    """It has SmolVLM-256M's proportions, and a vision tower of a third of the `width`."""
    heads = max(1, width // HEAD_WIDTH)
    text = {
        "model_type": "llama",
        "vocab_size": len(tokenizer),
        "pad_token_id": tokenizer.pad_token_id,
        "num_hidden_layers": 2,
        "hidden_size": width,
        "intermediate_size": width * 8 // 3,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // math.gcd(heads, 3),
        "max_position_embeddings": 8192,
    }
    vision = {
        "image_size": IMAGE_SIDE,
        "patch_size": PATCH_SIDE,
        "num_hidden_layers": 2,
        "hidden_size": 16 * max(1, width // 48),
        "intermediate_size": 64 * max(1, width // 48),
        "num_attention_heads": 2,
    }
    config = transformers.Idefics3Config(
        text_config=text,
        vision_config=vision,
        scale_factor=1,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(seed)
    return transformers.Idefics3ForConditionalGeneration(config)


@dataclass
class Data:
    """The conversations to `train` on and those `held_out`, with a processor for them in `folder`."""

    folder: Path
    train: dict[str, str]
    held_out: dict[str, str]
    tokenizer: Any

    @classmethod
    def write(cls, folder: Path, source: Path) -> "Data":
        rows = conversations(source)
        rows = [rows[number] for number in np.random.default_rng(0).permutation(len(rows))]
        processor = small_processor(rows[HELD_OUT:])
        processor.save_pretrained(folder / "processor")
        train = write_dataset(folder / "train.jsonl", rows[HELD_OUT:], source)
        held_out = write_dataset(folder / "held_out.jsonl", rows[:HELD_OUT], source)
        return cls(folder, train, held_out, processor.tokenizer)

    def config(
        self, max_length: int | None, batch_size: int, dataset: dict[str, str] | None = None, **task: Any
    ) -> CfgNode:
        processor = {"PATH": str(self.folder / "processor")}
        task |= {"TYPE": {"NAME": "Chat", "MAX_LENGTH": max_length}, "BATCH_SIZE": batch_size}
        return chat_config(self.folder, dataset or self.train, processor, **task)

    def lengths(self, max_length: int | None) -> Any:
        return stream_of(self.config(max_length, 1, SAMPLER="LengthGroupSampler")).lengths.tokens


def steps_of(cfg: CfgNode, passes: int) -> int:
    return passes * stream_of(cfg).schedule.batches_per_pass


def batches_of(cfg: CfgNode, passes: int = 1) -> Iterator[Batch]:
    steps = steps_of(cfg, passes)
    with build_train_loader(cfg) as loader:
        yield from (batch for _, batch in itertools.islice(loader, steps))


def summed_loss(model: Any, batch: Batch) -> tuple[torch.Tensor, int]:
    """And the number of targets. Only those get logits, so that padding costs nothing in the head."""
    inputs = batch["inputs"] | {"use_cache": False}
    targets = inputs.pop("labels")[:, 1:]
    is_target = targets != IGNORE_LABEL
    logits = model.lm_head(model.model(**inputs).last_hidden_state[:, :-1][is_target])
    return functional.cross_entropy(logits, targets[is_target], reduction="sum"), len(logits)


def step(model: Any, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    loss, targets = summed_loss(model, batch)
    (loss / targets).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def typical(batches: Sequence[Batch], count: int) -> list[Batch]:
    """So many that have about the pass's mean of samples, real tokens, all tokens and pairs of tokens.

    A few random batches would measure their luck, as one long conversation doubles a batch's padding.
    """
    sizes = []
    for batch in batches:
        rows, width = batch["inputs"]["input_ids"].shape
        sizes.append([len(batch["keys"]), int(real_tokens(batch)), rows * width, rows * width**2])
    relative, rng = sizes / np.mean(sizes, axis=0), np.random.default_rng(0)
    choices = (rng.choice(len(batches), count, replace=False) for _ in range(20_000))
    return [batches[n] for n in min(choices, key=lambda own: np.abs(relative[own].mean(axis=0) - 1).max())]


def real_share(batches: Sequence[Batch]) -> float:
    return int(sum(map(real_tokens, batches))) / sum(b["inputs"]["input_ids"].numel() for b in batches)


def spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def speed_at(data: Data, model: Any, max_length: int, row_lengths: Sequence[int], args: Namespace) -> float:
    """Print a table for conversations that are cut to `max_length`, and return the best gain."""
    whole, cut = data.lengths(None), data.lengths(max_length)
    print(
        f"\nMAX_LENGTH {max_length:,} for all: it cuts {(whole > max_length).mean():.1%} of the "
        f"conversations (the longest has {whole.max():,} tokens), "
        f"and {1 - cut.sum() / whole.sum():.1%} of the tokens"
    )
    configs = {
        SHUFFLED: data.config(max_length, PADDED_BATCH_SIZE, SAMPLER="ShuffleSampler"),
        GROUPED: data.config(max_length, PADDED_BATCH_SIZE, SAMPLER="LengthGroupSampler"),
    }
    for length in row_lengths:
        rows = max(1, round(PADDED_BATCH_SIZE * cut.mean() / length))
        configs[f"packed, {rows} x {length:,}"] = cfg = data.config(
            max_length, rows, PACK={"MAX_TOKENS": length}
        )
        check_packing(model, cfg)
    timed, shares = {}, {}
    for name, cfg in configs.items():
        batches = list(batches_of(cfg))
        timed[name], shares[name] = typical(batches, args.steps), real_share(batches)
    tokens = {name: int(sum(map(real_tokens, batches))) for name, batches in timed.items()}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    step(model, optimizer, timed[SHUFFLED][0])  # to warm up
    seconds = {name: np.zeros(args.rounds) for name in configs}
    for number, turn, name in itertools.product(range(args.rounds), range(args.steps), configs):
        start = time.process_time()
        step(model, optimizer, timed[name][turn])
        seconds[name][number] += time.process_time() - start
    rates = {name: tokens[name] / seconds[name] for name in configs}
    print(f"{'':18}  real, pass  real, timed  a step  {'real tokens/s':24}{'x shuffled':22}x by length")
    for name, own in rates.items():
        print(
            f"{name:18}  {shares[name]:10.1%}  {real_share(timed[name]):11.1%}  "
            f"{tokens[name] // args.steps:6,}  {spread(own, ',.0f'):24}"
            f"{spread(own / rates[SHUFFLED], '.2f'):22}{spread(own / rates[GROUPED], '.2f')}",
            flush=True,
        )
    return max(np.median(rates[name] / rates[SHUFFLED]) for name in rates.keys() - {SHUFFLED, GROUPED})


def describe(model: Any) -> str:
    text = model.config.text_config
    size = f"{model.num_parameters() / 1e6:.1f} million weights"
    return f"Width {text.hidden_size}, {text.num_hidden_layers} layers, {size}, {text._attn_implementation}"


def compare_speed(data: Data, args: Namespace) -> int:
    model = small_model(data.tokenizer, args.width)
    print(
        f"{describe(model)}. Median and range of {args.rounds} rounds of {args.steps} steps, taken in turns."
    )
    # A row below MAX_LENGTH cuts the conversations further, so it gets padded batches of its own to match.
    groups = itertools.groupby(sorted(args.row_lengths), lambda length: min(length, args.max_length))
    gains = {limit: speed_at(data, model, limit, list(lengths), args) for limit, lengths in groups}
    limit = max(gains)
    return verdict(f"\n{GOAL} x shuffled at MAX_LENGTH {limit:,}, with the best rows", gains[limit] >= GOAL)


@torch.no_grad()
def held_out_loss(model: Any, batches: Sequence[Batch]) -> float:
    losses, targets = zip(*(summed_loss(model.eval(), batch) for batch in batches), strict=True)
    return float(sum(losses)) / sum(targets)


def train(model: Any, cfg: CfgNode, passes: int) -> None:
    optimizer, steps = torch.optim.AdamW(model.train().parameters(), LEARNING_RATE), steps_of(cfg, passes)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for batch in batches_of(cfg, passes):
        step(model, optimizer, batch)
        schedule.step()


def compare_loss(data: Data, args: Namespace) -> int:
    padded = data.config(args.max_length, PADDED_BATCH_SIZE, SAMPLER="ShuffleSampler")
    # So short a run still gains from every step, so the rows get the length that gives as many steps.
    length = math.ceil(data.lengths(args.max_length).sum() / (steps_of(padded, 1) * PACKED_ROWS * 0.99))
    packed = data.config(args.max_length, PACKED_ROWS, PACK={"MAX_TOKENS": max(length, args.max_length)})
    held_out = list(batches_of(data.config(args.max_length, 1, data.held_out)))
    model = small_model(data.tokenizer, args.loss_width)
    check_packing(model, packed)
    print(f"\n{describe(model)}, {args.passes} passes, MAX_LENGTH {args.max_length:,}")
    print(f"Loss on {len(held_out)} held-out conversations; untrained {held_out_loss(model, held_out):.3f}")
    print(f"{'':18}  steps   mean  seeds")
    losses = []
    for name, cfg in {
        SHUFFLED: padded,
        f"packed, {PACKED_ROWS} x {max(length, args.max_length):,}": packed,
    }.items():
        own = []
        for seed in range(args.seeds):
            cfg.SEED, model = seed, small_model(data.tokenizer, args.loss_width, seed)
            train(model, cfg, args.passes)
            own.append(held_out_loss(model, held_out))
        each = "  ".join(f"{loss:.3f}" for loss in own)
        print(f"{name:18}  {steps_of(cfg, args.passes):5}  {np.mean(own):.3f}  {each}", flush=True)
        losses.append(own)
    gap, among_seeds = np.mean(losses[1]) - np.mean(losses[0]), np.ptp(losses[0])
    goal = f"Packed less padded, {gap:+.3f}, within the range of the padded seeds, {among_seeds:.3f}"
    return verdict(goal, abs(gap) <= among_seeds)


def main() -> int:
    parts = {"speed": compare_speed, "loss": compare_loss}
    parser = parser_with_data(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--max-length", type=int, default=1024)
    speed, loss = map(parser.add_argument_group, parts)
    speed.add_argument("--width", type=int, default=576, help=f"a multiple of {HEAD_WIDTH}")
    speed.add_argument("--row-lengths", type=int, nargs="+", default=[512, 1024, 2048, 4096])
    speed.add_argument("--rounds", type=int, default=3)
    speed.add_argument("--steps", type=int, default=2, help="in a round")
    loss.add_argument("--loss-width", type=int, default=64)
    loss.add_argument("--passes", type=int, default=2)
    loss.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        data = Data.write(Path(scratch), args.data)
        return max([parts[name](data, args) for name in args.parts])


if __name__ == "__main__":
    sys.exit(main())

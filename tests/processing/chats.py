"""Conversations, and the configs and references for their tests."""

import itertools

import numpy as np
from PIL import Image

from uniloader import Record, build_test_loader, get_cfg

IMAGE, VIDEO = {"type": "image"}, {"type": "video"}


def picture(number, size=None):
    size = size or (40 + 30 * (number % 3), 90)
    return np.random.default_rng(number).integers(0, 256, (*size, 3), dtype=np.uint8)


def say(role, *parts, **more):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content, **more}


def exchange(*turns):
    """The user's and the assistant's turns in alternation, each a text or a tuple of parts."""
    roles = itertools.cycle(["user", "assistant"])
    return [say(next(roles), *(turn if isinstance(turn, tuple) else [turn])) for turn in turns]


def record(messages, key=0, **fields):
    """With a picture for each `image` part."""
    count = sum(part == IMAGE for m in messages if isinstance(m["content"], list) for part in m["content"])
    return Record(
        key=key, messages=messages, **{"images": [picture(key + n) for n in range(count)], **fields}
    )


MIXED = [
    exchange("a cat", "the dog", "a bird", "red"),
    exchange((IMAGE, "describe"), "a red circle"),
    exchange((IMAGE, "left"), "one", ("and", IMAGE, IMAGE), "a small car"),
    exchange("one sentence", "green"),
]


def config(folder, path, records, kind="Chat", task=(), **more):
    """One task `t` that trains and is tested on the `records`, which may be just their messages."""
    records = [own if isinstance(own, Record) else record(own, key) for key, own in enumerate(records)]
    cfg = get_cfg()
    cfg.merge_from_other_cfg(
        {
            "OUTPUT_DIR": str(folder / "run"),
            "MODEL": {"NAME": "HuggingFaceModel", "PATH": str(path)},
            "DATALOADER": {"NUM_WORKERS": 0, "SYNC": "seed"},
        }
    )
    kind = {"NAME": "Chat", **kind} if isinstance(kind, dict) else kind
    own = {"TYPE": kind, "TRAIN": records, "TEST": {"val": records}, "BATCH_SIZE": len(records)}
    cfg.TASKS = {"t": own | dict(task)}
    cfg.merge_from_other_cfg(more)
    return cfg


def first_batch(cfg):
    with build_test_loader(cfg, "t", "val") as loader:
        return next(iter(loader))


def runs(labels, tokenizer):
    """The text of each run of trained tokens in one row."""
    groups = itertools.groupby(labels.tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_trained, run in groups if is_trained]


def own_inputs(processor, records, **options):
    """What the processor's own `apply_chat_template` gives for a batch."""

    def filled(own):
        images = map(Image.fromarray, own.images or ())
        return [
            {**m, "content": [{**p, "image": next(images)} if p == IMAGE else p for p in m["content"]]}
            for m in own.messages
        ]

    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", **options}
    return dict(processor.apply_chat_template([filled(own) for own in records], **options))

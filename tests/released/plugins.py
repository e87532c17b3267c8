"""Components as a user of the first release would write them. Configs name this file in IMPORTS."""

import os
import random

import numpy as np
import torch

from tests.released import drawing
from uniloader import DATASETS, MIXERS, SAMPLERS, TASKS, TRANSFORMS, DataError, Metadata, Record, configurable
from uniloader.config import DataPath
from uniloader.transforms.text import TextTransform


def global_draws():
    return [random.randrange(1000), int(np.random.randint(1000)), int(torch.randint(1000, ()))]


def draws(rng):
    return [*global_draws(), int(rng.integers(1000))]


def window_label(file, first_frame, choices):
    return [os.path.basename(file), first_frame, choices]


class Sized:
    def __init__(self, size: int = 12):
        self.size = size

    def __len__(self):
        return self.size


@DATASETS.register()
class PinScenes(Sized):
    """Every field that a built-in task reads. Some records share a picture."""

    metadata = Metadata(
        class_names=["__background__", *drawing.THINGS],
        predicate_names=["__background__", *drawing.PREDICATES],
        flip_map={2: 3, 3: 2},
    )

    def __init__(self, size: int = 12, encoding: str = "JPEG"):
        self.size, self.encoding = size, encoding

    def __getitem__(self, index):
        n = index % 10
        boxes = drawing.boxes(n)
        labels = [1 + (n + i) % 4 for i in range(len(boxes))]
        return Record(
            key=f"#s{index}",
            image=drawing.encoded(drawing.picture(n), self.encoding) if n % 2 else drawing.picture(n),
            media_id=f"scene {n}" if n < 6 else None,
            size=drawing.SIZES[n % 5],
            captions=drawing.captions(index),
            boxes=boxes,
            labels=labels,
            attributes=[[1 + i] * (i % 3) for i in range(len(boxes))],
            relations=[[0, 1, 2], [0, 1, 4], [2, 1, 3], [1, 2, 1]],
            **self.text_fields(index, labels),
        )

    def text_fields(self, index, labels):
        return {"extra": {"tag": drawing.COLOURS[index % 5] if index % 4 else " "}}


@DATASETS.register()
class PinQuestions(PinScenes):
    def text_fields(self, index, labels):
        reasons = {"rationale_choices": ["because a dog", "because two cups"], "rationale_answer": 1}
        return {
            "referent": index % 3,
            "question": f"what is near {drawing.THINGS[labels[2] - 1]} 2 ?",
            "choices": [f"a {thing}" for thing in drawing.THINGS[: 2 + index % 3]],
            "answer": "a desk" if index % 2 else 0,
            "extra": {"mentions": {"question": [2]}, **(reasons if index % 3 else {})},
        }


@DATASETS.register()
class PinTexts(Sized):
    def __getitem__(self, index):
        return Record(key=f"#{index}", captions=drawing.captions(index), size=drawing.SIZES[index % 5])

    def shard_sizes(self):
        return np.diff([*range(0, self.size, 5), self.size])


@DATASETS.register()
class PinCrashing(PinTexts):
    """One record kills its worker while the stored run is made. Later only the run's ledger keeps it out."""

    def __getitem__(self, index):
        if index == 2 and "PIN_CRASH" in os.environ:
            os._exit(1)
        return super().__getitem__(index)

    def fingerprint(self):
        return "crashing"


@DATASETS.register()
class PinClips:
    """Lists of frames and parts of video files and, `with_pictures`, a picture after each two."""

    def __init__(self, root: DataPath, with_pictures: bool = False):
        self.root, self.with_pictures = root, with_pictures

    def __len__(self):
        return 6

    def __getitem__(self, index):
        fields = {"key": f"#c{index}", "media_id": f"clip {index}", "captions": drawing.captions(index)}
        if self.with_pictures and index % 3 == 2:
            return Record(image=drawing.picture(index), **fields)
        if index % 2:
            return Record(video=f"{self.root}/1.mp4", start=index / 10, end=0.45 + index * 0.35, **fields)
        return Record(video=[drawing.encoded(f) for f in drawing.frames(index, 2 + 2 * index)], **fields)


@DATASETS.register()
class PinDrawingData(Sized):
    def __init__(self, size: int = 12):
        self.size, self.built = size, global_draws()

    def __getitem__(self, index):
        extra = {"built": self.built, "read": global_draws()}
        return Record(
            key=f"#{index}", image=drawing.picture(index), captions=drawing.captions(index), extra=extra
        )


@DATASETS.register()
class PinFlawed(Sized):
    """Bad in every way that is substituted."""

    def __getitem__(self, index):
        if index in (3, 10):
            raise DataError("torn") if index == 3 else FileNotFoundError("gone")
        flaws = {5: {"image": b"no picture"}, 6: {"image": None}, 13: {"boxes": [[0, 0, np.nan, 4]]}}
        return Record(**{"key": f"#{index}", "image": drawing.picture(index), **flaws.get(index, {})})


@DATASETS.register()
class PinExtras(Sized):
    """Keys in `extra` that are not files, chats or anything else that the loader should act on."""

    def __init__(self, size: int = 12, lacking: str = "", every: int = 5, with_picture: bool = False):
        self.size, self.lacking, self.every, self.with_picture = size, lacking, every, with_picture

    def __getitem__(self, index):
        extra = {
            "images": [f"no file {index}.jpg", "nor this"],
            "videos": [] if index % 2 else [f"no video {index}"],
            "messages": [{"from": "nobody", "value": index}] if index % 2 else "hello",
            "answers": {"cup": index} if index % 2 else ("a", 2),
        }
        if index % self.every == 0:
            extra.pop(self.lacking, None)
        return Record(
            key=f"#{index}", image=drawing.picture(index) if self.with_picture else None, extra=extra
        )


@SAMPLERS.register()
class PinDrawingSampler:
    def __init__(self, dataset):
        self.size = len(dataset)

    def __len__(self):
        return self.size

    def order(self, pass_index, rng):
        return np.roll(np.random.permutation(self.size)[rng.permutation(self.size)], sum(global_draws()))


@MIXERS.register()
class PinMixer:
    def __init__(self, task_weights, task_sizes):
        self.base = {task: weight * task_sizes[task] for task, weight in task_weights.items()}

    def weights(self, step):
        return {
            task: weight * (1 + (step // 20 + i) % 3) for i, (task, weight) in enumerate(self.base.items())
        }

    def next_change(self, step):
        return step - step % 20 + 20


@TRANSFORMS.register()
class PinDraws:
    def __call__(self, sample, rng):
        sample.extra.setdefault("notes", []).append(draws(rng))
        return sample


@TRANSFORMS.register()
class PinPaint:
    """Paints in place, where a later crop or flip moves it."""

    def __call__(self, sample, rng):
        sample.extra.setdefault("notes", []).append([sample.image.shape, sample.window])
        sample.image[..., : sample.image.shape[-2] // 3, rng.integers(3)] = 255
        return sample


@TRANSFORMS.register()
class PinTranspose:
    def __call__(self, sample, rng):
        sample.image, sample.boxes = sample.image.swapaxes(0, 1), sample.boxes[:, [1, 0, 3, 2]]
        return sample

    def for_test(self):
        return None


@TRANSFORMS.register()
class PinLateShift:
    """For after Normalize. Each draw moves a part of its own, so that none hides another."""

    def __call__(self, sample, rng):
        for part, draw in zip(sample.image.chunk(4, dim=-1), draws(rng), strict=True):
            part += draw / 500
        return sample


@TRANSFORMS.register()
class PinPrefix(TextTransform):
    def rewrite(self, sample, rng):
        colour = drawing.COLOURS[rng.integers(5)]
        sample.text, sample.texts = f"{colour} {sample.text}", [f"{colour} {text}" for text in sample.texts]


@TASKS.register()
class PinProbe:
    """Reports what a task is given. `traits` are the attributes that a task may have."""

    FIELDS = "text window original_size boxes box_ids labels attributes relations referent"

    def __init__(self, requires: list[str] = (), traits: dict | None = None, fields: str = FIELDS):
        self.requires, self.fields = requires, fields.split()
        vars(self).update(traits or {})

    def encode(self, sample, rng):
        seen = {name: getattr(sample, name) for name in self.fields}
        seen |= {name: sample.extra.get(name) for name in ("frames", "notes")}
        seen |= {"shape": getattr(sample.image, "shape", None), "draws": draws(rng)}
        seen |= {"extra": repr(sample.record.extra) if sample.record.extra else None}
        return {name: value for name, value in seen.items() if value is not None}

    def collate(self, items):
        return {"seen": items, "draws": global_draws()}


@TASKS.register()
class PinOwnImages:
    requires = ("image",)

    def __init__(self, as_float: bool = False):
        self.as_float = as_float

    def encode(self, sample, rng):
        return {"image": torch.from_numpy(sample.image).permute(2, 0, 1).flip(1)}

    def collate(self, items):
        images = torch.stack([item["image"] for item in items])
        return {"images": images / 255 if self.as_float else images}


@TASKS.register()
class PinFinishing(TASKS.get("Caption")):
    size_divisor = 16

    def finish(self, batch):
        return {**batch, "images": -batch["images"], "lengths": batch["attention_mask"].sum(1)}


class OwnOptions:
    """Its options have names that a later release might want for context."""

    def __init__(self, processor: str, messages: int = 0, stage: str = ""):
        self.options = [processor, messages, stage]


@DATASETS.register()
class PinOptionData(OwnOptions):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Record(key=f"#{index}", extra={"options": self.options})


@SAMPLERS.register()
class PinOptionSampler(OwnOptions):
    def __len__(self):
        return 4

    def order(self, pass_index, rng):
        return np.roll(range(4), len(self.options[0]) + self.options[1])


@TRANSFORMS.register()
class PinOptionTransform(OwnOptions):
    def __call__(self, sample, rng):
        sample.extra.setdefault("notes", []).append(self.options)
        return sample


@TRANSFORMS.register()
class PinDefaultOptions(PinOptionTransform):
    def __init__(self, processor=None, messages="none"):
        self.options = [processor, messages]


@TRANSFORMS.register()
class PinConfiguredOptions(PinOptionTransform):
    @configurable
    def __init__(self, processor, messages=None):
        self.options = [processor, messages]

    @classmethod
    def from_config(cls, cfg):
        return {"processor": cfg.PROCESSOR.upper()}


@TASKS.register()
class PinOptionTask(PinProbe):
    def __init__(self, processor: str, messages: list[str], task_name, batch_size, stream_key):
        super().__init__()
        self.options = [processor, messages, task_name, batch_size, stream_key]

    def collate(self, items):
        return {**super().collate(items), "options": self.options}

"""Runs of frames with no text, as video restoration trains on."""

import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from uniloader.config import TASKS, CfgNode, configurable, plain_arguments
from uniloader.config.components import Options, located
from uniloader.io.images.media import location_of
from uniloader.io.video.clip import window_of
from uniloader.structures import Batch, Sample
from uniloader.tasks.sequence_output import SequenceOutput
from uniloader.utils.errors import ConfigError

_LOADERS_KEYS = {"keys", "group_ids", "image_sizes", "original_sizes", "frame_mask", "indices", "is_padding"}


@TASKS.register(built_in=True)
class FrameSequence:
    """All of a clip's frames as `images`, or as several named `outputs` made from one decode.

    Args:
        outputs: {batch key: options}, with the options of `SequenceOutput`. They apply after the task's
            transforms, and take the place of `Normalize`.
        labels: A function, named `module.function`, or `file.function` for a file in IMPORTS. It is given the
            file, the first frame's number and {output: {crop_x, crop_y, flipped}}. The batch has the list
            of its results as `labels`.
    """

    requires = ("image",)
    keeps_frames = True
    default_head = "SuperResolutionHead"
    default_evaluator = "PsnrEvaluator"

    @configurable
    def __init__(
        self,
        outputs: Mapping[str, SequenceOutput] | None = None,
        labels: Callable[[str, int, dict[str, Any]], Any] | None = None,
        stage: str = "train",
    ) -> None:
        self.outputs, self.labels, self.stage = dict(outputs or {}), labels, stage
        if taken := sorted(self.outputs.keys() & {"labels", *_LOADERS_KEYS}):
            raise ConfigError(f"batches already have the key {taken[0]}. Give that output another name.")

    @classmethod
    def from_config(cls, cfg: CfgNode, root_cfg: CfgNode | None = None) -> dict[str, Any]:
        outputs = cfg.get("OUTPUTS") or CfgNode()
        if not isinstance(outputs, CfgNode):
            raise ConfigError(f"{cfg.place('OUTPUTS')}: give a mapping, such as {{frames: {{WIDTH: 256}}}}.")
        with located(cfg.place("LABELS")):
            labels = _function(str(cfg["LABELS"]), root_cfg) if cfg.get("LABELS") else None
        return {"outputs": {name: _output(outputs, name) for name in outputs}, "labels": labels}

    def encode(self, sample: Sample, rng: Generator) -> dict[str, Any]:
        item: dict[str, Any] = {"frames": {}}
        choices = {} if self.outputs else {"images": _choice_of_transforms(sample)}
        for name, output in self.outputs.items():
            frames = sample.image.reshape(-1, *sample.image.shape[-3:])
            item["frames"][name], choices[name] = output.cut(frames, rng if self.stage == "train" else None)
        if self.outputs:
            sample.image = None  # or the loader would add the whole frames as `images`
        if self.labels is not None:
            item["label"] = self.labels(*_file_and_first_frame(sample), choices)
        return item

    def collate(self, items: list[dict[str, Any]]) -> Batch:
        batch: Batch = {}
        for name in self.outputs:
            sequences = [item["frames"][name] for item in items]
            if len(shapes := {sequence.shape[:3] for sequence in sequences}) > 1:
                raise ConfigError(
                    f"the output {name} has several (frames, height, width), {sorted(shapes)}, "
                    "in one batch. Give it a WIDTH and a HEIGHT, add SampleFrames, or use batches of 1."
                )
            batch.setdefault("outputs", {})[name] = torch.from_numpy(np.stack(sequences))
        if self.labels is not None:
            batch["labels"] = [item["label"] for item in items]
        return batch

    def finish(self, batch: Batch) -> Batch:
        """Frames travel as bytes, and take their form on the device."""
        for name, frames in (batch.pop("outputs") if self.outputs else {}).items():
            batch[name] = self.outputs[name].convert(frames)
        return batch


def _output(outputs: CfgNode, name: str) -> SequenceOutput:
    with located(outputs.place(name)):
        if not isinstance(outputs[name], CfgNode):
            raise ConfigError("give the output's options as a mapping, or {} for the defaults.")
        options = Options.of(outputs[name], {})
        options["NAME"] = "an output"
        arguments = plain_arguments(SequenceOutput, options)
        options.refuse_unread()
        return SequenceOutput(**arguments)


def _function(name: str, root_cfg: CfgNode | None) -> Callable[..., Any]:
    stem, _, attribute = name.rpartition(".")
    files = [entry for entry in (root_cfg.IMPORTS if root_cfg else ()) if f"/{entry}".endswith(f"/{stem}.py")]
    try:
        function = getattr(_module_of(files[0]), attribute) if files else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"cannot find {name} ({error}). Name a function, with its file in IMPORTS."
        ) from error
    if not callable(function):
        raise ConfigError(f"{name} is not a function. Name one as module.function.")
    return function


def _module_of(file: str) -> Any:
    path = os.path.realpath(file)
    for module in reversed(list(sys.modules.values())):
        own = getattr(module, "__dict__", {}).get("__file__")
        if own and os.path.realpath(own) == path:
            return module
    raise ImportError(f"{file} has not been imported")


def _file_and_first_frame(sample: Sample) -> tuple[str, int]:
    record, first = sample.record, sample.extra.get("frames", [0])[0]
    window = window_of(record)
    if isinstance(record.video, list | tuple) and window:
        return window.file, window.first + first
    return location_of(record.video) or record.key, first


def _choice_of_transforms(sample: Sample) -> dict[str, int | bool]:
    """As an output would have it: in the pixels of the scaled and flipped frame."""
    left, top, right, bottom = sample.window or (0, 0, 1, 1)
    (height, width), flipped = sample.image.shape[-3:-1], left > right
    from_left = sample.original_size[1] - left if flipped and sample.original_size else left
    return {
        "crop_x": round(from_left * width / abs(right - left)),
        "crop_y": round(top * height / (bottom - top)),
        "flipped": flipped,
    }

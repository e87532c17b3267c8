"""Batches as Uni-Perceiver's model takes them."""

from typing import Any

import torch
from numpy.random import Generator

from uniloader.config import TASKS, CfgNode, configurable, plain_arguments
from uniloader.config.components import build_component, context_of
from uniloader.config.tasks import task_config
from uniloader.io.images.media import location_of
from uniloader.structures import IGNORE_LABEL, Batch, Sample
from uniloader.structures.traits import TaskTraits
from uniloader.tasks.caption import Caption
from uniloader.tasks.masked_lm import MaskedLM
from uniloader.tasks.retrieval import Retrieval
from uniloader.utils.credentials import redact
from uniloader.utils.errors import ConfigError
from uniloader.utils.topology import Topology

_TASK_TYPES = {Caption: "image_caption", Retrieval: "image_retrieval", MaskedLM: "text_mlm"}
_IGNORED_TARGET = -1
_VOCABULARY = "Vocab_Word"


@TASKS.register(built_in=True)
class UniPerceiverLayout:
    """Adds `input_sample`, `target_sample`, `target_idx`, `target_set`, `task_info` and `task_name`.

    The batch keeps its usual keys, so heads and evaluators work as they do for `task`.

    Args:
        task: `Caption`, `Retrieval` or `MaskedLM`.
        task_info: Entries to add to the batch's `task_info`, or to change there.
        task_name: By default the task's name in the config.
    """

    single_image = True

    @configurable
    def __init__(
        self,
        task: Caption | Retrieval | MaskedLM,
        task_info: dict[str, Any] | None = None,
        task_name: str = "",
        stage: str = "train",
    ) -> None:
        task_type = next((name for kind, name in _TASK_TYPES.items() if isinstance(task, kind)), None)
        if task_type is None:
            raise ConfigError(
                f"Uni-Perceiver has no layout for {type(task).__name__}. "
                "Set TASK to Caption, Retrieval or MaskedLM."
            )
        if isinstance(task, Caption) and task.text.tokenizer.mask_id is None:
            raise ConfigError("captions in this layout need a mask token. Use ClipTokenizer.")
        self.task, self.task_name, self.stage = task, task_name, stage
        self.task_info = {"task_type": task_type, "dataset_name": task_name, **(task_info or {})}
        self.text, self.requires = task.text, task.requires
        self.default_head, self.default_evaluator = task.default_head, task.default_evaluator
        self.uses_pixels = TaskTraits.of(task).uses_pixels

    @classmethod
    def from_config(
        cls, cfg: CfgNode, root_cfg: CfgNode, task_name: str, batch_size: int, topology: Topology, stage: str
    ) -> dict[str, Any]:
        """Build the inner `TASK`, and fill `task_info` from the task's entry in the config."""
        entry, share = task_config(root_cfg, task_name), -(-batch_size // topology.world_size)
        arguments = plain_arguments(cls, cfg, skip=["task"])
        info = {
            "dataset_name": entry.TRAIN if isinstance(entry.TRAIN, str) else task_name,
            "batch_size": share if stage == "train" else entry.TEST_BATCH_SIZE or share,
            "sampling_weight": entry.WEIGHT,
            **arguments.pop("task_info", {}),
        }
        task = build_component(TASKS, cfg.component("TASK"), context_of(cfg))
        return {**arguments, "task": task, "task_info": info}

    def encode(self, sample: Sample, rng: Generator) -> dict[str, Any]:
        key, location = sample.record.key, location_of(sample.record.image)
        is_number = key.isascii() and key.isdecimal() and str(int(key)) == key
        info = {"id": int(key) if is_number else key, **({"path": redact(location)} if location else {})}
        return {"item": self.task.encode(sample, rng), "info": info}

    def collate(self, items: list[dict[str, Any]]) -> Batch:
        batch = self.task.collate([item["item"] for item in items])
        return {**batch, "sample_info": [item["info"] for item in items]}

    def finish(self, batch: Batch) -> Batch:
        """Add Uni-Perceiver's keys to the finished batch."""
        infos, padding = batch.pop("sample_info"), batch["attention_mask"] == 0
        ids, rows = batch["input_ids"].masked_fill(padding, 0), len(infos)
        inputs, targets = [], []
        if isinstance(self.task, Retrieval):
            flags = {}
            if self.stage != "train":
                flags = {"sample_alone": True}
                counts = torch.bincount(batch["text_to_image"], minlength=rows).tolist()
                infos = [{**i, "id": (i["id"], [i["id"]] * k)} for i, k in zip(infos, counts, strict=True)]
            targets = [_part(ids, "text", "target", padding, [flags] * rows)]
        elif isinstance(self.task, MaskedLM):
            inputs = [_part(ids, "text", "input", padding, [{}] * rows)]
        elif self.stage == "train":
            queries = ~padding * self.text.tokenizer.mask_id
            both, flags = torch.cat([ids, queries], dim=1), {"text_spe_cat": True}
            inputs = [_part(both, "text", "input", padding.repeat(1, 2), [flags] * rows)]
        # Only an input text has words to predict.
        labels = [batch["labels"]] if inputs else []
        image = [_part(batch["images"], "image", "input", None, infos)] if "images" in batch else []
        return {
            **batch,
            "input_sample": image + inputs,
            "target_sample": targets,
            "target_idx": [row.masked_fill(row == IGNORE_LABEL, _IGNORED_TARGET) for row in labels],
            "target_set": [_VOCABULARY] * len(labels),
            "task_info": dict(self.task_info),
            "task_name": self.task_name,
        }


def _part(
    data: torch.Tensor, modality: str, role: str, padding: torch.Tensor | None, infos: list[dict[str, Any]]
) -> dict[str, Any]:
    return {
        "data": data,
        "modality": modality,
        "data_type": role,
        "invalid_mask": padding,
        "sample_info": [dict(info) for info in infos],
    }

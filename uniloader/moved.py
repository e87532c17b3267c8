"""Keeps the paths of released modules importable after their files have moved."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "datasets.arrow_chunks": "datasets.shards.arrow_chunks",
    "datasets.coco_captions": "datasets.captions.coco",
    "datasets.coco_instances": "datasets.regions.coco_instances",
    "datasets.flickr_captions": "datasets.captions.flickr",
    "datasets.frame_folder": "datasets.video.frame_folder",
    "datasets.gqa": "datasets.regions.gqa",
    "datasets.image_folder": "datasets.captions.image_folder",
    "datasets.json_lines_captions": "datasets.captions.json_lines",
    "datasets.karpathy_captions": "datasets.captions.karpathy",
    "datasets.parquet": "datasets.shards.parquet",
    "datasets.refcoco": "datasets.regions.refcoco",
    "datasets.sbu_captions": "datasets.captions.sbu",
    "datasets.subset": "datasets.wrappers.subset",
    "datasets.table_captions": "datasets.captions.table",
    "datasets.text_corpus": "datasets.captions.text_corpus",
    "datasets.text_graphs": "datasets.regions.text_graphs",
    "datasets.tsv_video_text": "datasets.tsv.video_text",
    "datasets.vcr": "datasets.regions.vcr",
    "datasets.video_folder": "datasets.video.video_folder",
    "datasets.visual_genome_captions": "datasets.captions.visual_genome",
    "datasets.visual_genome_h5": "datasets.regions.visual_genome_h5",
    "datasets.visual_genome_json": "datasets.regions.visual_genome_json",
    "datasets.webdataset": "datasets.shards.webdataset",
    "datasets.windows": "datasets.video.base",
    "evaluation.multiple_choice": "evaluation.accuracy",
    "io.caches.decoded": "io.caches.shrinking",
    "io.caches.resized": "io.caches.shrinking",
    "loader.mixers": "loader.schedule.mixers",
    "loader.mixers.loss_driven": "loader.schedule.mixers.loss_driven",
    "loader.mixers.round_robin": "loader.schedule.mixers.weighted",
    "loader.mixers.scheduled": "loader.schedule.mixers.scheduled",
    "loader.mixers.temperature": "loader.schedule.mixers.weighted",
    "loader.mixers.weighted": "loader.schedule.mixers.weighted",
    "samplers.limited": "samplers.shuffle",
    "samplers.node_distributed": "samplers.per_rank",
    "samplers.node_split": "samplers.per_rank",
    "samplers.sequential": "samplers.shuffle",
    "samplers.shard_shuffle": "samplers.shuffle",
    "structures.wrappers": "structures.contracts",
    "tasks.text_task": "tasks.base",
    "transforms.compose": "transforms.canvas",
    "transforms.crop": "transforms.geometry",
    "transforms.flip": "transforms.geometry",
    "transforms.imagenet": "transforms.libraries",
    "transforms.pad": "transforms.geometry",
    "transforms.resize": "transforms.geometry",
}
"""Each released path below `uniloader`, and where that module is now."""


class MovedModules(MetaPathFinder, Loader):
    """An import hook that answers an old path with the very module that is at the new one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Claim the old paths, and leave all others to Python."""
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == "uniloader" and old in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        """Put the moved module in the place of the empty `module`."""
        # An import returns whatever its module has left in `sys.modules`.
        new = MOVED[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"uniloader.{new}")

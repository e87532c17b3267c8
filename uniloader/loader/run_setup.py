"""The components that a config describes for one task, each built when first needed."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from uniloader.config import SAMPLERS, TASKS, TOKENIZERS, TRANSFORMS, CfgNode, Registry
from uniloader.config.components import Lazy, build_component, located
from uniloader.config.imports import run_imports
from uniloader.config.tasks import task_config
from uniloader.datasets.base import metadata_of
from uniloader.datasets.build import build_dataset
from uniloader.datasets.wrappers.exclusion import (
    Excluding,
    exclusion_files,
    read_exclusions,
    without_excluded,
)
from uniloader.datasets.wrappers.parts import Part, parts_of, with_parts
from uniloader.io.storage.settings import apply_settings
from uniloader.loader.pipeline.frames import frames_per_sample
from uniloader.structures import Dataset, Sampler, Task, Tokenizer, Transform
from uniloader.transforms.canvas import twins_for_test
from uniloader.transforms.compose import flattened
from uniloader.transforms.normalize import Normalize
from uniloader.transforms.temporal import SampleFrames
from uniloader.utils.errors import ConfigError, suggest
from uniloader.utils.global_rng import preserved_globals, seed_globals
from uniloader.utils.keyed import hash_key
from uniloader.utils.topology import Topology


def prepare_process(cfg: CfgNode) -> None:
    """Make a process ready to build, or to unpickle, the config's components."""
    run_imports(cfg)
    apply_settings(cfg)


class TaskSetup:
    """The task `name` on its training data or, given a `split`, on that test set.

    Setups that are given one `shared` dict build equal datasets and tokenizers only once.
    """

    def __init__(
        self,
        cfg: CfgNode,
        name: str,
        split: str | None = None,
        topology: Topology | None = None,
        shared: dict[Any, Any] | None = None,
    ) -> None:
        prepare_process(cfg)
        self.root_cfg, self.name, self.split = cfg, name, split
        self.cfg = task_config(cfg, name)
        self.stage = "train" if split is None else "test"
        self.topology = topology or Topology()
        self._shared = {} if shared is None else shared
        if split is not None and split not in self.cfg.TEST:
            raise ConfigError(
                f"{self.cfg.place('TEST')}: there is no {split}. {suggest(split, self.cfg.TEST)}"
            )

    @property
    def context(self) -> dict[str, Any]:
        """What the task's components receive, if they name it."""
        return {
            "root_cfg": self.root_cfg,
            "stage": self.stage,
            "topology": self.topology,
            "task_name": self.name,
            "stream_key": hash_key(self.root_cfg.SEED, self.name),
            "batch_size": Lazy(lambda: self.batch_size),
            "tokenizer": Lazy(lambda: self.tokenizer),
            "dataset": Lazy(lambda: self.dataset),
            "train_dataset": Lazy(
                lambda: self._dataset(self.cfg, "TRAIN", "train") if self.cfg.TRAIN else None
            ),
            "metadata": Lazy(lambda: metadata_of(self.dataset)),
            "task": Lazy(lambda: self.task),
            "task_transforms": Lazy(lambda: self.transforms),
        }

    @property
    def data_place(self) -> str:
        """Where the config names this setup's data."""
        node, key = self._data_entry()
        return node.place(key)

    @cached_property
    def batch_size(self) -> int:
        """Of training, over all ranks. Evaluation, which takes its share of it, goes without the cap."""
        size, cap = self.cfg.BATCH_SIZE, self.cfg.MAX_BATCH_SIZE
        if self.cfg.BATCH_FRAMES:
            frames = frames_per_sample(self.dataset, self.task, self.transforms)
            size *= max(1, self.cfg.BATCH_FRAMES // frames)
        return min(size, cap) if cap and self.stage == "train" else size

    @cached_property
    def tokenizer(self) -> Tokenizer:
        spec = self.cfg.component("TOKENIZER")
        return self._once(spec.dump(), lambda: build_component(TOKENIZERS, spec, {"root_cfg": self.root_cfg}))

    @cached_property
    def dataset(self) -> Dataset:
        members = [part.dataset for part in self.parts]
        if not any(isinstance(member, Excluding) for member in members):
            return self._whole_dataset()
        return with_parts(self._whole_dataset(), iter(members))

    @cached_property
    def parts(self) -> list[Part]:
        """The single datasets that make up `dataset`. Those for training lack what EXCLUDE lists."""
        node, key = self._data_entry()
        place = f"{self.name}.TRAIN" if node is self.cfg else f"{self.name}.TEST.{key}"
        parts = parts_of(self._whole_dataset(), node.components(key), self.root_cfg.DATASETS, place)
        if node is not self.cfg or not (locations := exclusion_files(self.root_cfg)):
            return parts
        with located(self.root_cfg.place("EXCLUDE")):
            files = self._once(("EXCLUDE", *locations), lambda: list(map(read_exclusions, locations)))
        return [part._replace(dataset=without_excluded(part.dataset, part.name, files)) for part in parts]

    @cached_property
    def task(self) -> Task:
        task = self._build(TASKS, self.cfg.component("TYPE"), without=("task",))
        if isinstance(task.requires, str):  # as ("image") is, for want of a comma
            raise ConfigError(
                f"{self.cfg.place('TYPE')}: its requires is a text. Write a list: [{task.requires!r}]."
            )
        return task

    @cached_property
    def sampler(self) -> Sampler:
        default = getattr(self.dataset, "default_sampler", None) or "ShuffleSampler"
        return self._build(SAMPLERS, self._spec("SAMPLER", default))

    @cached_property
    def transforms(self) -> list[Transform]:
        own_for_test = self.stage == "test" and self.cfg.TEST_TRANSFORMS is not None
        specs = self.cfg.components("TEST_TRANSFORMS" if own_for_test else "TRANSFORMS")
        transforms = [self._build(TRANSFORMS, spec) for spec in specs]
        if own_for_test:  # it has no other way to be told that it evaluates
            transforms = [t.for_test() if isinstance(t, SampleFrames) else t for t in transforms]
        return flattened(
            twins_for_test(transforms) if self.stage == "test" and not own_for_test else transforms
        )

    @cached_property
    def normalize(self) -> Normalize | None:
        """The task's `Normalize`, built alone: other transforms may need data that is not at hand."""
        keys = [key for key in ("TRANSFORMS", "TEST_TRANSFORMS") if self.cfg[key]]
        specs = (spec for key in keys for spec in self.cfg.components(key) if spec.NAME == "Normalize")
        built = (self._build(TRANSFORMS, spec) for spec in specs)
        return next((transform for transform in built if isinstance(transform, Normalize)), None)

    def build_from_key(self, registry: Registry, key: str, **context: Any) -> Any:
        """Build the task's HEAD or EVALUATOR, by default its TYPE's, with further `context`."""
        default = getattr(self.task, f"default_{key.lower()}", None)
        if self.cfg[key] is None and default is None:
            raise ConfigError(
                f"{self.cfg.place('TYPE')}: this type has no default {key.lower()}. Set the task's {key}."
            )
        return build_component(registry, self._spec(key, default), {**self.context, **context})

    def _spec(self, key: str, default: Any) -> CfgNode:
        """The component under `key`. Options without a NAME are for the default one."""
        if self.cfg[key] is None:
            self.cfg[key] = default
        elif isinstance(self.cfg[key], CfgNode) and "NAME" not in self.cfg[key]:
            self.cfg[key]["NAME"] = default
        return self.cfg.component(key)

    def _build(self, registry: Registry, spec: CfgNode, without: tuple[str, ...] = ()) -> Any:
        context = {k: v for k, v in self.context.items() if k not in without}
        return self._seeded(lambda: build_component(registry, spec, context))

    def _data_entry(self) -> tuple[CfgNode, str]:
        if self.split is None and self.cfg.TRAIN:
            return self.cfg, "TRAIN"
        # A task that only evaluates still has a head to build, which may need the metadata.
        return self.cfg.TEST, self.split or next(iter(self.cfg.TEST))

    def _whole_dataset(self) -> Dataset:
        node, key = self._data_entry()
        return self._dataset(node, key, "train" if node is self.cfg else "test")

    def _dataset(self, node: CfgNode, key: str, stage: str) -> Dataset:
        context = {name: self.context[name] for name in ("root_cfg", "topology", "tokenizer")}
        context.update(stage=stage, batch_size=self.cfg.BATCH_SIZE)
        specs = [spec.dump() for spec in (*node.components(key), self.cfg.component("TOKENIZER"))]
        return self._once((stage, self.cfg.BATCH_SIZE, *specs), lambda: build_dataset(node, key, context))

    def _once(self, identity: Any, make: Callable[[], Any]) -> Any:
        if identity not in self._shared:
            self._shared[identity] = self._seeded(make)
        return self._shared[identity]

    def _seeded(self, make: Callable[[], Any]) -> Any:
        """A constructor that shuffles or splits with the global generators does so alike on every rank."""
        with preserved_globals():
            seed_globals(hash_key(self.root_cfg.SEED, "build"))
            return make()

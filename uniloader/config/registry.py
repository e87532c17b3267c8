"""The registries through which a config names its components."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fvcore.common.registry import Registry as FvcoreRegistry

from uniloader.config.imports import load_plugins
from uniloader.utils.errors import ConfigError, suggest

BUILT_IN: list[type] = []
"""The built-in components of all kinds that have been imported."""


class Registry(FvcoreRegistry):
    """A table of components by name. The built-in ones load on first use, and a user's may shadow them.

    Args:
        name: The registry's name, for messages.
        package: The package whose import registers the built-in components.
        must_have: The attributes that each built component needs.
    """

    def __init__(self, name: str, package: str | None = None, must_have: Sequence[str] = ()) -> None:
        super().__init__(name)
        self.name, self.must_have = name, must_have
        self._package = package
        self._built_in: dict[str, Any] = {}
        self._families: dict[str, Callable[[str], Any]] = {}

    def register(self, obj: Any = None, *, name: str | None = None, built_in: bool = False) -> Any:
        """Add a component, as `@R.register()`, `@R.register` or `R.register(obj)`, and return it.

        Args:
            obj: A class, or a function that builds the component.
            name: What a config calls it; by default its `__name__`.
            built_in: For uniloader's own classes, which promise what `Traits.is_built_in` says.
        """
        if obj is None:
            return lambda decorated: self.register(decorated, name=name, built_in=built_in)
        name = name or obj.__name__
        table = self._built_in if built_in else self._obj_map
        if built_in:
            BUILT_IN.append(obj)
        if table.setdefault(name, obj) is not obj:
            raise ConfigError(
                f"{name} is registered twice in {self.name}, by {table[name].__module__} and by "
                f"{obj.__module__}. Rename one, or use register(name=...)."
            )
        return obj

    def register_family(self, prefix: str, lookup: Callable[[str], Any]) -> None:
        """Let `lookup("Name")` answer for every `prefix.Name`."""
        self._families[prefix] = lookup

    def get(self, name: str) -> Any:
        """Return the component called `name`, or raise a `ConfigError` that is also a `KeyError`."""
        load_plugins()
        if name in self._obj_map:
            return self._obj_map[name]
        known = dict(iter(self))
        prefix, _, member = name.partition(".")
        if name in known:
            return known[name]
        if prefix in self._families:
            return self._families[prefix](member)
        raise _UnknownNameError(
            f"{self.name} has no {name}. {suggest(name, known)} "
            "For a component of your own, name its file in IMPORTS."
        )

    def __contains__(self, name: str) -> bool:
        return name in dict(iter(self))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if self._package is not None:
            importlib.import_module(self._package)
        load_plugins()
        return iter({**self._built_in, **self._obj_map}.items())

    def __repr__(self) -> str:
        return f"Registry of {self.name}: {', '.join(sorted(name for name, _ in self))}"

    __str__ = __repr__


class _UnknownNameError(ConfigError, KeyError):
    """Also a KeyError, which is what code written for fvcore's registry catches."""

    __str__ = Exception.__str__


DATASETS = Registry("DATASETS", "uniloader.datasets", ("__len__", "__getitem__"))
"""The formats, which `TRAIN`, `TEST` and `DATASETS` name."""
SAMPLERS = Registry("SAMPLERS", "uniloader.samplers", ("__len__", "order"))
"""The orders that a task's `SAMPLER` names."""
TRANSFORMS = Registry("TRANSFORMS", "uniloader.transforms", ("__call__",))
"""What a task's `TRANSFORMS` and `TEST_TRANSFORMS` list."""
TOKENIZERS = Registry("TOKENIZERS", "uniloader.text")
"""What `TOKENIZER` names."""
PROCESSORS = Registry("PROCESSORS", "uniloader.processing")
"""What `PROCESSOR` names."""
TASKS = Registry("TASKS", "uniloader.tasks", ("requires", "encode", "collate"))
"""The objectives that a task's `TYPE` names."""
MIXERS = Registry("MIXERS", "uniloader.loader.schedule.mixers", ("weights",))
"""The ways to share the steps among tasks, which `DATALOADER.MIXER` names."""
CACHES = Registry("CACHES", "uniloader.io.caches")
"""The media caches that a task's `CACHE` names."""
MODELS = Registry("MODELS", "uniloader.modeling")
"""What `MODEL` names."""
HEADS = Registry("HEADS", "uniloader.modeling.heads")
"""The reference model's heads, which a task's `HEAD` names."""
EVALUATORS = Registry("EVALUATORS", "uniloader.evaluation", ("reset", "process", "evaluate"))
"""What a task's `EVALUATOR` names."""
HOOKS = Registry("HOOKS", "uniloader.integrations.wandb")
"""What the config's `HOOKS` lists."""

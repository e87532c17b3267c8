"""Building one dataset of a config, which may be a user's function, class or object."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from uniloader.config import DATASETS, CfgNode
from uniloader.config.components import CONTEXT, build_component, context_parameters, factory_of, located
from uniloader.config.live import Live
from uniloader.datasets.own.adapt import adapt, is_hugging_face, needs_no_adapting
from uniloader.datasets.own.items import ItemReader, class_names
from uniloader.datasets.own.listed import ListedRecords
from uniloader.structures import Dataset
from uniloader.utils import notes

_FILLED_IN = {"name", *CONTEXT["DATASETS"]} - {"root_cfg"}


def build_records(spec: CfgNode, context: Mapping[str, Any]) -> Dataset:
    """Build the component `spec`, and have it give records. A run calls a function for its list only once."""
    if isinstance(spec.NAME, Live) and is_hugging_face(spec.NAME.value):  # so that it takes FIELDS
        spec = spec.clone()
        spec.update(NAME="HuggingFaceDataset", PATH=spec.NAME)
    built, identity = context.get("built", {}), ("listed", spec.identity())
    if identity in built:
        dataset, remarks = built[identity]
    else:
        factory = factory_of(DATASETS, spec.NAME)
        is_released_form = not isinstance(spec.NAME, Live) and spec.NAME not in DATASETS.thing_classes
        if not is_released_form and not inspect.isclass(factory):
            factory = _keeping_defaults(factory)
        with notes.collected() as remarks, located(spec.place("NAME")):
            dataset = build_component(DATASETS, spec, context, factory)
            if not (is_released_form and needs_no_adapting(dataset, context)):
                classes = class_names(DATASETS.thing_classes.get(spec.NAME))
                dataset = adapt(dataset, ItemReader(str(spec.NAME), classes), context)
        if isinstance(dataset, ListedRecords) and not _takes_context(factory):
            built[identity] = dataset, remarks
    notes.repeat(remarks)
    return dataset


def _keeping_defaults(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` without the parameters whose defaults a run would replace unasked.

    In `lambda name=name: load(name)` they hold the variable of a loop.
    """

    @functools.wraps(function)
    def call(**arguments: Any) -> Any:
        return function(**arguments)

    signature = inspect.signature(function)
    kept = [p for p in signature.parameters.values() if p.default is p.empty or p.name not in _FILLED_IN]
    call.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    return call


def _takes_context(factory: Callable[..., Any]) -> bool:
    names = CONTEXT["DATASETS"].intersection(inspect.signature(factory).parameters)
    return bool(names or context_parameters(factory)) or hasattr(factory, "from_config")

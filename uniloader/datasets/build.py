"""From a config's ways of naming data to a dataset."""

import logging
from collections.abc import Mapping
from typing import Any

from uniloader.config import DATASETS, CfgNode
from uniloader.config.components import build_component, located
from uniloader.datasets.wrappers.concat import ConcatDataset
from uniloader.structures import Dataset, Metadata
from uniloader.utils.errors import ConfigError, suggest

logger = logging.getLogger(__name__)


def build_dataset(node: CfgNode, key: str, context: Mapping[str, Any]) -> Dataset:
    """Build `node[key]`: a name from the config's DATASETS, a component, or a list of these read as one.

    A name may come with options, as in `{NAME: vg, SPLIT: val}`, which are merged over its entry.
    """
    parts = [_build_part(spec, context) for spec in node.components(key)]
    with located(node.place(key)):
        if not parts:
            raise ConfigError("the list of datasets is empty. Name at least one.")
        return parts[0] if len(parts) == 1 else ConcatDataset(parts)


def _build_part(spec: CfgNode, context: Mapping[str, Any]) -> Dataset:
    name, inside = spec.NAME, context.get("inside_datasets", ())
    named = context["root_cfg"].DATASETS if "root_cfg" in context else {}
    if name in named and name not in inside:
        entry = CfgNode(named, ["DATASETS"], new_allowed=True)
        del spec["NAME"]
        if spec:
            entry.merge({name: spec})
        return build_dataset(entry, name, {**context, "inside_datasets": (*inside, name)})
    if name not in DATASETS:
        hint = suggest(name, [*named, *(registered for registered, _ in DATASETS)])
        problem = f"{name} contains itself." if name in inside else f"there is no dataset {name}. {hint}"
        raise ConfigError.at(spec.place("NAME"), f"{problem} Name one from DATASETS, or a registered format.")
    dataset = build_component(DATASETS, spec, context)
    if not isinstance(metadata := getattr(dataset, "metadata", None), Metadata | None):
        logger.warning(
            "The metadata of %s is a %s, and is not used. For class names or a flip map, give a Metadata.",
            name,
            type(metadata).__name__,
        )
    return dataset

"""Building the data that a config names, where a list is read as one dataset, and finding its parts again."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from uniloader.config import DATASETS, CfgNode
from uniloader.config.components import located
from uniloader.config.live import Live
from uniloader.datasets.alternatives import with_alternatives
from uniloader.datasets.own.build import build_records
from uniloader.datasets.wrappers.concat import ConcatDataset
from uniloader.structures import Dataset, Metadata
from uniloader.utils import notes
from uniloader.utils.errors import ConfigError, suggest
from uniloader.utils.logs import get_logger

logger = get_logger(__name__)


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
    named = context["root_cfg"].DATASETS if "root_cfg" in context else CfgNode()
    if name in named and name not in inside:
        entry = named.only(name)
        del spec["NAME"]
        if spec:
            entry.merge({name: spec})
        return build_dataset(entry, name, {**context, "inside_datasets": (*inside, name)})
    if not isinstance(name, Live) and name not in DATASETS:
        hint = suggest(name, [*named, *(registered for registered, _ in DATASETS)])
        problem = f"{name} contains itself." if name in inside else f"there is no dataset {name}. {hint}"
        raise ConfigError.at(
            spec.place("NAME"),
            f"{problem} Name one from DATASETS, or a registered format. If you register it yourself, do so "
            "in a file that IMPORTS names, so that every rank and command finds it.",
        )
    with notes.collected() as remarks:
        dataset = build_records(with_alternatives(spec, context.get("root_cfg")), context)
    label = inside[-1] if inside else _described(spec)
    notes.repeat(remark._replace(dataset=remark.dataset or label) for remark in remarks)
    if not isinstance(metadata := getattr(dataset, "metadata", None), Metadata | None):
        logger.warning(
            "The metadata of %s is a %s, and is not used. For class names or a flip map, give a Metadata.",
            name,
            type(metadata).__name__,
        )
    return dataset


def _described(spec: CfgNode) -> str:
    """A dataset's format with its first option that is a text, which is mostly its path."""
    texts = (value for option, value in spec.items() if option != "NAME" and isinstance(value, str))
    return f"{spec.NAME} {next(texts, '')}".rstrip()


class Part(NamedTuple):
    """One of the single datasets that a task's data consists of.

    Exclusion files hold the `name`, so keep it stable. Parts with an equal `spec` were described alike.
    """

    name: str
    spec: str
    dataset: Dataset


def parts_of(dataset: Dataset, specs: Sequence[CfgNode], named: Collection[str], place: str) -> list[Part]:
    """Return the single datasets in `dataset`, which was built from the `specs` at `place` in the config.

    A part whose spec is just one of the `named` datasets has that name. Any other is called by its place.
    """
    members = dataset.parts if len(specs) > 1 and isinstance(dataset, ConcatDataset) else [dataset]
    parts: list[Part] = []
    for number, (spec, member) in enumerate(zip(specs, members, strict=True)):
        own_place = f"{place}.{number}" if len(specs) > 1 else place
        name = spec.NAME if spec.NAME in named and len(spec) == 1 else own_place
        parts += _flattened(Part(name, spec.identity(), member))
    return parts


def with_parts(dataset: Dataset, replacements: Iterator[Dataset]) -> Dataset:
    """Return `dataset` with its parts replaced, in their order.

    Nested lists stay nested, as a sampler may weigh them.
    """
    if not isinstance(dataset, ConcatDataset):
        return next(replacements)
    return ConcatDataset([with_parts(member, replacements) for member in dataset.parts])


def single_datasets(dataset: Dataset) -> list[Dataset]:
    """Return the parts that `with_parts` replaces."""
    return [part.dataset for part in _flattened(Part("", "", dataset))]


def _flattened(part: Part) -> Iterator[Part]:
    if not isinstance(part.dataset, ConcatDataset):
        yield part
        return
    for number, member in enumerate(part.dataset.parts):
        yield from _flattened(Part(f"{part.name}.{number}", f"{part.spec}{number}.", member))

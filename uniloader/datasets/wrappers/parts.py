"""The single datasets behind a task's TRAIN or a test set, and what the config calls them."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from uniloader.config import CfgNode
from uniloader.datasets.wrappers.concat import ConcatDataset
from uniloader.structures import Dataset


class Part(NamedTuple):
    """Exclusion files hold the `name`, so keep it stable. Parts with an equal `spec` were described alike."""

    name: str
    spec: str
    dataset: Dataset


def parts_of(dataset: Dataset, specs: Sequence[CfgNode], named: Collection[str], place: str) -> list[Part]:
    """Of a dataset built from `specs`. A part that is not just one of the `named` is called by its place."""
    members = dataset.parts if len(specs) > 1 and isinstance(dataset, ConcatDataset) else [dataset]
    parts: list[Part] = []
    for number, (spec, member) in enumerate(zip(specs, members, strict=True)):
        own_place = f"{place}.{number}" if len(specs) > 1 else place
        name = spec.NAME if spec.NAME in named and len(spec) == 1 else own_place
        parts += _flattened(Part(name, spec.dump(), member))
    return parts


def with_parts(dataset: Dataset, replacements: Iterator[Dataset]) -> Dataset:
    """`dataset` with its parts replaced, in their order. Lists stay nested, as a sampler may weigh them."""
    if not isinstance(dataset, ConcatDataset):
        return next(replacements)
    return ConcatDataset([with_parts(member, replacements) for member in dataset.parts])


def _flattened(part: Part) -> Iterator[Part]:
    if not isinstance(part.dataset, ConcatDataset):
        yield part
        return
    for number, member in enumerate(part.dataset.parts):
        yield from _flattened(Part(f"{part.name}.{number}", f"{part.spec}{number}.", member))

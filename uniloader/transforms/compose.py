"""Several transforms as one."""

from collections.abc import Sequence

from numpy.random import Generator

from uniloader.structures import Sample, Transform
from uniloader.transforms.canvas import Canvas, Deferred, evaluation_forms, run_chain


class Compose(Deferred):
    """A chain whose geometry fuses with that of its neighbours."""

    def __init__(self, transforms: Sequence[Transform]) -> None:
        self.transforms = list(transforms)

    def draw(self, canvas: Canvas, sample: Sample, rng: Generator) -> Sample:
        return run_chain(self.transforms, canvas, sample, rng)

    def _members(self) -> Sequence[Transform]:
        return self.transforms

    def for_test(self) -> "Compose":
        """Return the chain of its members' forms for evaluation."""
        return Compose(evaluation_forms(self.transforms))


def flattened(transforms: Sequence[Transform]) -> list[Transform]:
    """The same chain with each `Compose` replaced by its members."""
    return [m for t in transforms for m in (flattened(t.transforms) if isinstance(t, Compose) else [t])]

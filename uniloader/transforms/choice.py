"""One of several chains of transforms."""

from collections.abc import Sequence
from typing import Any

from numpy.random import Generator

from uniloader.config import TRANSFORMS, CfgNode, configurable
from uniloader.config.components import build_component
from uniloader.structures import Sample, Transform
from uniloader.transforms.canvas import Canvas, Deferred, run_chain, twins_for_test
from uniloader.transforms.compose import Compose, flattened
from uniloader.transforms.crop import CenterCrop
from uniloader.transforms.normalize import Normalize
from uniloader.utils.errors import ConfigError


@TRANSFORMS.register(built_in=True)
class RandomChoice(Deferred):
    """Applies one of `choices`, each a transform or a list of them, drawn uniformly per sample or clip.

    Evaluation takes the first choice whose deterministic twin has a centre crop, or else the first of all.
    """

    @configurable
    def __init__(self, choices: Sequence[Transform | Sequence[Transform]]) -> None:
        self.chains = [flattened(choice if isinstance(choice, Sequence) else [choice]) for choice in choices]
        if not self.chains:
            raise ConfigError("CHOICES is empty. List at least one transform, or one list of them.")
        if any(isinstance(transform, Normalize) for chain in self.chains for transform in chain):
            raise ConfigError("Normalize acts on whole batches, so it cannot be a choice. Put it afterwards.")

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        if not isinstance(cfg["CHOICES"], list | tuple):
            raise ConfigError(f"{cfg.place('CHOICES')}: expected a list of transforms, or of lists of them.")
        numbered = {str(number): choice for number, choice in enumerate(cfg["CHOICES"])}
        choices, context = CfgNode(numbered, [cfg.place("CHOICES")], True), getattr(cfg, "context", {})
        return {
            "choices": [
                [build_component(TRANSFORMS, spec, context) for spec in choices.components(number)]
                for number in numbered
            ]
        }

    def draw(self, canvas: Canvas, sample: Sample, rng: Generator) -> Sample:
        return run_chain(self.chains[rng.integers(len(self.chains))], canvas, sample, rng)

    def for_test(self) -> Compose:
        twins = [flattened(twins_for_test(chain)) for chain in self.chains]
        cropping = (twin for twin in twins if any(isinstance(transform, CenterCrop) for transform in twin))
        return Compose(next(cropping, twins[0]))

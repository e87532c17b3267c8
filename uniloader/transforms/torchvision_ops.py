"""`torchvision.Name`: any pixel transform of `torchvision.transforms.v2`."""

import inspect
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from uniloader.config import TRANSFORMS, CfgNode
from uniloader.structures import Sample, Transform
from uniloader.transforms.geometry import CenterCrop, RandomResizedCrop
from uniloader.utils.errors import ConfigError, suggest

_DETERMINISTIC = {"CenterCrop", "Grayscale", "Identity", "Normalize", "Pad", "Resize", "RGB"}
_MOVING_PIXELS = {
    *("AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide", "ElasticTransform", "Pad", "Resize"),
    *("CenterCrop", "FiveCrop", "TenCrop", "RandomCrop", "RandomIoUCrop", "RandomResizedCrop", "ScaleJitter"),
    *("RandomAffine", "RandomPerspective", "RandomRotation", "RandomHorizontalFlip", "RandomVerticalFlip"),
    *("RandomResize", "RandomShortestSize", "RandomZoomOut"),
}


class TorchvisionTransform:
    """Applies `operation` to a sample's image, with one draw for all frames of a clip."""

    def __init__(self, operation: Any) -> None:
        self.operation = operation

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        if sample.image is None:
            return sample
        kind = type(self.operation)
        if sample.boxes is not None and kind.__name__ in _MOVING_PIXELS:
            raise ConfigError(
                f"torchvision.{kind.__name__} would move the image away from its boxes. "
                "Use the built-in resizes, crops and flip for this task."
            )
        if isinstance(sample.image, torch.Tensor):
            sample.image = self.operation(sample.image)
        else:
            result = self.operation(torch.from_numpy(sample.image).movedim(-1, -3)).movedim(-3, -1).numpy()
            sample.image = np.repeat(result, 3, axis=-1) if result.shape[-1] == 1 else result
        return sample

    def for_test(self) -> Transform | None:
        """Return itself if it draws nothing, a centre crop for a random one, and otherwise None."""
        name = type(self.operation).__name__
        # Were these two dropped, the model would be evaluated at another size than it is trained at.
        if name == "RandomCrop":
            return CenterCrop(tuple(self.operation.size))
        if name == "RandomResizedCrop":
            mode = getattr(self.operation.interpolation, "value", self.operation.interpolation)
            interpolation: Any = mode if mode in ("bilinear", "bicubic", "lanczos") else "nearest"
            return RandomResizedCrop(tuple(self.operation.size), interpolation=interpolation).for_test()
        return self if name in _DETERMINISTIC else None


class _Factory:
    """The registry's entry for `torchvision.<name>`, which builds a `TorchvisionTransform`."""

    def __init__(self, name: str) -> None:
        from torchvision.transforms import v2

        known = {n: c for n, c in vars(v2).items() if inspect.isclass(c) and issubclass(c, v2.Transform)}
        if name not in known:
            raise ConfigError(f"torchvision.transforms.v2 has no {name}. {suggest(name, known)}")
        self._kind, self._interpolation_mode = known[name], v2.InterpolationMode

    def from_config(self, cfg: CfgNode) -> dict[str, Any]:
        # torchvision checks its own arguments, and accepts more than its annotations say.
        parameters = inspect.signature(self._kind).parameters.values()
        return {p.name: cfg[p.name.upper()] for p in parameters if p.name.upper() in cfg}

    def __call__(self, **arguments: Any) -> TorchvisionTransform:
        try:
            if isinstance(arguments.get("interpolation"), str):
                arguments["interpolation"] = self._interpolation_mode(arguments["interpolation"])
            return TorchvisionTransform(self._kind(**arguments))
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"{error}. See torchvision's documentation of {self._kind.__name__}."
            ) from error


TRANSFORMS.register_family("torchvision", _Factory)

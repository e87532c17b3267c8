"""Any transform of `torchvision.transforms.v2`, under the name `torchvision.Name`."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from uniloader.config import TRANSFORMS, CfgNode
from uniloader.config.components import build_component, context_of
from uniloader.structures import Sample, Transform
from uniloader.transforms.canvas import Compose, evaluation_forms
from uniloader.transforms.geometry import CenterCrop, RandomResizedCrop
from uniloader.transforms.view import give_up_boxes, refuse_blowing_up
from uniloader.utils.errors import ConfigError, UserError, suggest

_DETERMINISTIC = {"CenterCrop", "Grayscale", "Identity", "Normalize", "Pad", "Resize", "RGB"}
_SETTING_THE_SIZE = {"CenterCrop", "RandomCrop", "RandomResizedCrop", "Resize"}
_MOVING_PIXELS = {
    *("AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide", "ElasticTransform", "Pad", "Resize"),
    *("CenterCrop", "FiveCrop", "TenCrop", "RandomCrop", "RandomIoUCrop", "RandomResizedCrop", "ScaleJitter"),
    *("RandomAffine", "RandomPerspective", "RandomRotation", "RandomHorizontalFlip", "RandomVerticalFlip"),
    *("RandomResize", "RandomShortestSize", "RandomZoomOut"),
}
CONTAINERS = {"Compose", "RandomApply", "RandomChoice", "RandomOrder"}
_OF_FLOATS = {"LinearTransformation", "Normalize"}
_MAKING_FLOATS = {"ConvertImageDtype", "Lambda", "ToDtype"}
_UNUSABLE = {
    name: reason
    for names, reason in {
        ("CutMix", "MixUp"): "mixes the images and labels of a batch, and a transform gets one sample. "
        "Call it in your task's `finish(batch)`.",
        (
            "FiveCrop",
            "TenCrop",
        ): "makes several images of one. Use CenterCrop, or call it in your task's `encode`.",
        (
            "RandomIoUCrop",
        ): "needs the boxes, which it is not given. Use RandomResizedCrop, which moves them.",
        ("SanitizeBoundingBoxes", "SanitizeKeyPoints"): "works on labels, which it is not given. Remove it.",
        ("ToPILImage",): "is not needed, as the other transforms take tensors. Remove it.",
    }.items()
    for name in names
}


class TorchvisionTransform:
    """Applies `operation` to a sample's image, with one draw for all frames of a clip."""

    def __init__(self, operation: Any) -> None:
        self.operation, self.name = operation, kind_of(operation)
        parts = list(with_members(operation))
        self.label = f"torchvision.{self.name}"
        moving = (name for name in map(kind_of, parts) if name in _MOVING_PIXELS)
        self.moving = next((f"torchvision.{name} would" for name in moving), None)
        """The start of a sentence on what moves the pixels, if anything does."""
        self._short_side = _unbounded_short_side(parts[1] if self.name == "Compose" else operation)

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        if sample.image is None:
            return sample
        self.give_up_boxes(sample)
        if isinstance(sample.image, torch.Tensor):
            sample.image = self._applied(sample.image)
        else:
            result = self._applied(torch.from_numpy(sample.image).movedim(-1, -3)).movedim(-3, -1).numpy()
            sample.image = np.repeat(result, 3, axis=-1) if result.shape[-1] == 1 else result
        return sample

    def give_up_boxes(self, sample: Sample) -> None:
        """Drop or refuse the sample's boxes, if they might no longer fit its image."""
        if self.moving:
            remedy = "Use the built-in resizes, crops and flip, and write your own function as f(sample)."
            give_up_boxes(sample, self.moving, remedy)

    def _run(self, image: torch.Tensor) -> torch.Tensor:
        return self.operation(image)

    def _of_member(self, member: Any) -> "TorchvisionTransform":
        return TorchvisionTransform(member)

    def _applied(self, image: torch.Tensor) -> torch.Tensor:
        if self._short_side:
            height, width = image.shape[-2:]
            size = (
                self._short_side * height // min(height, width),
                self._short_side * width // min(height, width),
            )
            refuse_blowing_up((height, width), size, image.shape[:-3].numel())
        try:
            return self._run(image)
        except UserError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            place = "after" if image.is_floating_point() else "before"
            raise ConfigError(
                f"{self.label} cannot take the {image.dtype} image of shape {tuple(image.shape)} "
                f"that it gets {place} Normalize ({error}). Change its options or its place, or remove it."
            ) from error

    def for_test(self) -> Transform | None:
        """Return itself if it draws nothing, a centre crop for a random one, and otherwise None."""
        # Were crops and resizes dropped, the model would be evaluated at another size than it is trained at.
        if self.name == "RandomCrop":
            return CenterCrop(tuple(self.operation.size))
        if self.name == "RandomResizedCrop":
            mode = getattr(self.operation.interpolation, "value", self.operation.interpolation)
            interpolation: Any = mode if mode in ("bilinear", "bicubic", "lanczos") else "nearest"
            return RandomResizedCrop(tuple(self.operation.size), interpolation=interpolation).for_test()
        if self.name in ("Compose", "RandomOrder"):
            return Compose(evaluation_forms([*map(self._of_member, self.operation.transforms)]))
        if self.name == "RandomChoice":
            first = self.operation.transforms[0]
            sets_size = any(kind_of(part) in _SETTING_THE_SIZE for part in with_members(first))
            return self._of_member(first).for_test() if sets_size else None
        return self if self.name in _DETERMINISTIC else None


def refuse_float_transforms(before_normalize: Sequence[Transform]) -> None:
    """Raise a `ConfigError` for a transform that needs floats among those that get `uint8` images."""
    for transform in before_normalize:
        parts = with_members(transform.operation) if isinstance(transform, TorchvisionTransform) else ()
        names = [kind_of(part) for part in parts]
        needing = next((name for name in names if name in _OF_FLOATS), None)
        if needing and not _MAKING_FLOATS.intersection(names):
            raise ConfigError(
                f"torchvision.{needing} needs floats, and images are uint8 until the built-in "
                "Normalize. List it after {NAME: Normalize, MEAN: 0, STD: 1}, which gives values from 0 to 1."
            )


def refuse_unusable(kind: str) -> None:
    """Raise a `ConfigError` if torchvision's transform of this name cannot work on one sample's image."""
    if reason := _UNUSABLE.get(kind):
        raise ConfigError(f"torchvision.{kind} {reason}")


def kind_of(operation: Any) -> str:
    """The name of torchvision's class that `operation` is an instance of, or "" if there is none.

    A `Compose` or `Normalize` is read rather than called, so a subclass that does something else is none.
    """
    own = next((kind for kind in type(operation).__mro__ if kind.__module__.startswith("torchvision.")), None)
    if own is None or (own.__name__ in ("Compose", "Normalize") and not acts_as(operation, own)):
        return ""
    return own.__name__


def acts_as(operation: Any, kind: type) -> bool:
    """Whether `operation` is a `kind`, and of no subclass that changes what a call does."""
    calls = ("__call__", "forward", "transform")
    is_same = all(getattr(type(operation), name, None) is getattr(kind, name, None) for name in calls)
    return isinstance(operation, kind) and is_same


def with_members(operation: Any) -> Iterator[Any]:
    """Yield `operation`, and all that it holds."""
    yield operation
    if kind_of(operation) in CONTAINERS:
        for member in operation.transforms:
            yield from with_members(member)


def _unbounded_short_side(operation: Any) -> int:
    """The most that `operation` resizes the short side to, or 0 unless the long one may get any length."""
    name = kind_of(operation)
    if name == "RandomResize":
        return operation.max_size
    if name == "RandomShortestSize" and operation.max_size is None:
        return max(operation.min_size)
    if name == "Resize" and operation.max_size is None and len(sides := np.ravel(operation.size)) == 1:
        return int(sides[0])
    return 0


class _Factory:
    """The registry's entry for `torchvision.<name>`, which builds a `TorchvisionTransform`."""

    def __init__(self, name: str) -> None:
        from torchvision.transforms import v2

        known = {n: c for n, c in vars(v2).items() if inspect.isclass(c) and issubclass(c, v2.Transform)}
        if name not in known:
            raise ConfigError(f"torchvision.transforms.v2 has no {name}. {suggest(name, known)}")
        self._kind, self._interpolation_mode = known[name], v2.InterpolationMode

    def from_config(self, cfg: CfgNode) -> dict[str, Any]:
        refuse_unusable(name := self._kind.__name__)
        # torchvision checks its own arguments, and accepts more than its annotations say.
        parameters = inspect.signature(self._kind).parameters.values()
        arguments = {p.name: cfg[p.name.upper()] for p in parameters if p.name.upper() in cfg}
        if name in CONTAINERS:
            listed = cfg["TRANSFORMS"]
            members = listed if isinstance(listed, list | tuple | torch.nn.ModuleList) else [listed]
            arguments["transforms"] = [_member(cfg, number, member) for number, member in enumerate(members)]
        return arguments

    def __call__(self, **arguments: Any) -> TorchvisionTransform:
        try:
            if isinstance(arguments.get("interpolation"), str):
                arguments["interpolation"] = self._interpolation_mode(arguments["interpolation"])
            return TorchvisionTransform(self._kind(**arguments))
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"{error}. See torchvision's documentation of {self._kind.__name__}."
            ) from error


def _member(container: CfgNode, number: int, entry: Any) -> Any:
    """torchvision's own object for one entry of a container's `TRANSFORMS`."""
    if callable(entry):
        return entry
    spec = CfgNode({str(number): entry}, [container.place("TRANSFORMS")], True).component(str(number))
    if not str(spec["NAME"]).startswith("torchvision."):
        raise ConfigError.at(
            spec.place("NAME"),
            f"{container['NAME']} holds only transforms named `torchvision.Name`, not {spec['NAME']}. "
            "List others directly, or in the CHOICES of the built-in RandomChoice, where [] does nothing.",
        )
    return build_component(TRANSFORMS, spec, context_of(container)).operation


TRANSFORMS.register_family("torchvision", _Factory)

"""Transforms from other libraries: any of torchvision's as `torchvision.Name`, and timm's ImageNet recipe."""

import inspect
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image

from uniloader.config import TRANSFORMS, CfgNode
from uniloader.io.images.pixels import Interpolation
from uniloader.structures import Sample, Transform
from uniloader.transforms.canvas import Compose
from uniloader.transforms.geometry import CenterCrop, RandomFlip, RandomResizedCrop, ResizeShortestEdge
from uniloader.transforms.normalize import Normalize
from uniloader.utils.errors import ConfigError, suggest
from uniloader.utils.global_rng import preserved_globals, seed_globals
from uniloader.utils.keyed import draw_key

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


@TRANSFORMS.register(built_in=True)
class ImageNetRecipe(Compose):
    """A random resized crop, a flip, RandAugment, `Normalize` and random erasing, drawn once per clip.

    Evaluation resizes the short side to `size` × 256 / 224, cuts from the middle and normalises.

    Args:
        rand_augment: The policy in timm's notation, or "" for none.
        color_jitter: The strength of the changes to brightness, contrast and saturation. As in timm, they
            are made only without `rand_augment`.
        erase_prob: The probability of filling one region with noise.
    """

    def __init__(
        self,
        size: int = 224,
        interpolation: Interpolation = "bicubic",
        rand_augment: str = "rand-m9-mstd0.5-inc1",
        color_jitter: float = 0.4,
        erase_prob: float = 0.25,
        mean: tuple[float, float, float] = (0.485, 0.456, 0.406),
        std: tuple[float, float, float] = (0.229, 0.224, 0.225),
    ) -> None:
        if color_jitter < 0 or not 0 <= erase_prob <= 1:
            raise ConfigError("COLOR_JITTER must be 0 or more, and ERASE_PROB from 0 to 1.")
        self.size, self.interpolation, self.normalize = size, interpolation, Normalize(mean, std)
        chain: list[Transform] = [RandomResizedCrop(size, interpolation=interpolation), RandomFlip()]
        if rand_augment:
            chain.append(_RandAugment(rand_augment, size, mean, interpolation))
        elif color_jitter:
            from torchvision.transforms.v2 import ColorJitter

            chain.append(TorchvisionTransform(ColorJitter(color_jitter, color_jitter, color_jitter)))
        super().__init__([*chain, self.normalize, *([_Erase(erase_prob)] if erase_prob else [])])

    def for_test(self) -> Compose:
        """Return ImageNet's usual resize, centre crop and `Normalize`."""
        resize = ResizeShortestEdge(self.size * 256 // 224, interpolation=self.interpolation)
        return Compose([resize, CenterCrop(self.size), self.normalize])

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        # A canvas holds only uint8, so it cannot carry the image past Normalize.
        for transform in self.transforms:
            sample = transform(sample, rng)
        return sample


class _RandAugment:
    """timm's RandAugment, with one draw for all frames of a clip."""

    def __init__(self, policy: str, size: int, mean: tuple[float, ...], interpolation: Interpolation) -> None:
        from timm.data.auto_augment import rand_augment_transform

        settings = {
            "translate_const": int(size * 0.45),
            "img_mean": tuple(min(255, round(255 * channel)) for channel in mean),
            # Pillow's shears and rotations have no Lanczos filter.
            "interpolation": Image.Resampling[interpolation.replace("lanczos", "bicubic").upper()],
        }
        try:
            self._augment: Any = rand_augment_transform(policy, settings)
        except (AssertionError, ValueError) as error:
            raise ConfigError(
                f"timm cannot read the RAND_AUGMENT {policy!r}. Write it like rand-m9-n2-mstd0.5-inc1."
            ) from error

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        if sample.image is None:
            return sample
        if sample.boxes is not None:
            raise ConfigError('RandAugment would move the image away from its boxes. Set RAND_AUGMENT "".')
        key, frames = draw_key(rng), []
        with preserved_globals():
            for frame in sample.image.reshape(-1, *sample.image.shape[-3:]):
                seed_globals(key)
                frames.append(np.asarray(self._augment(Image.fromarray(frame))))
        sample.image = np.stack(frames).reshape(sample.image.shape)
        return sample


class _Erase:
    """timm's random erasing, which fills one region of a normalised image with noise."""

    def __init__(self, prob: float) -> None:
        from timm.data.random_erasing import RandomErasing

        self._erase = RandomErasing(prob, mode="pixel", max_count=1, device="cpu")

    def __call__(self, sample: Sample, rng: Generator) -> Sample:
        if sample.image is not None:
            # As channels of one image, a clip's frames all lose the same region.
            sample.image = self._erase(sample.image.flatten(end_dim=-3)).reshape(sample.image.shape)
        return sample

"""The reference model: shared encoders, and one head per task."""

from uniloader.modeling.build import build_model
from uniloader.modeling.encoders import Encoders, Fusion
from uniloader.modeling.image_encoder import ImageFeatures
from uniloader.modeling.multi_task import MultiTaskModel

__all__ = ["Encoders", "Fusion", "ImageFeatures", "MultiTaskModel", "build_model"]

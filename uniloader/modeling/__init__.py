"""The models: the reference model, with shared encoders and a head per task, and those of transformers."""

from uniloader.modeling.build import build_model
from uniloader.modeling.encoders import Encoders, Fusion
from uniloader.modeling.huggingface import HuggingFaceModel
from uniloader.modeling.image_encoder import ImageFeatures
from uniloader.modeling.isolation import check_packing
from uniloader.modeling.multi_task import MultiTaskModel

__all__ = [
    "Encoders",
    "Fusion",
    "HuggingFaceModel",
    "ImageFeatures",
    "MultiTaskModel",
    "build_model",
    "check_packing",
]

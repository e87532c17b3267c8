"""A model of transformers as a run's model. Each objective that it serves has a file."""

from uniloader.modeling.huggingface.model import HuggingFaceModel

__all__ = ["HuggingFaceModel"]

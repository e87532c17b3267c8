"""A model's own processor, which turns images and texts into its inputs."""

from uniloader.processing.huggingface import HuggingFaceProcessor

__all__ = ["HuggingFaceProcessor"]

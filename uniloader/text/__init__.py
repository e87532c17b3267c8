"""Tokenizers, and recipes on token ids."""

from uniloader.text.clip import ClipTokenizer
from uniloader.text.huggingface import HuggingFaceTokenizer

__all__ = ["ClipTokenizer", "HuggingFaceTokenizer"]

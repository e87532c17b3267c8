"""Our stream in transformers' `Trainer`. It needs the extra `trainer`."""

from uniloader.integrations.transformers.trainer import StreamTrainer

__all__ = ["StreamTrainer"]

"""The stream: from a config, or from your own loaders, to batches."""

from uniloader.loader.build import build_test_loader, build_train_loader
from uniloader.loader.meta_loader import MetaLoader
from uniloader.loader.pipeline.device import move_to_device

__all__ = ["MetaLoader", "build_test_loader", "build_train_loader", "move_to_device"]

"""The stream."""

from uniloader.loader.build import build_test_loader, build_train_loader
from uniloader.loader.device import move_to_device
from uniloader.loader.meta_loader import MetaLoader

__all__ = ["MetaLoader", "build_test_loader", "build_train_loader", "move_to_device"]

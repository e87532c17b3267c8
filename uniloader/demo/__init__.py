"""Drawn scenes of coloured shapes, in real formats, on which small models learn their tasks in minutes."""

from uniloader.demo.chat_files import write_chat_demo
from uniloader.demo.files import write_demo

__all__ = ["write_chat_demo", "write_demo"]

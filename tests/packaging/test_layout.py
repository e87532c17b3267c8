"""The package's folders and imports."""

import ast
import graphlib
import importlib
from collections import Counter
from pathlib import Path

import pytest

import uniloader
from uniloader.moved import MOVED

PACKAGE = Path(uniloader.__file__).parent
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
}


def imported_by(file):
    """Also inside functions, and for type checkers only."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (member if member in FILES else node.module for member in members)


def test_no_folder_has_more_than_20_modules():
    assert [folder for folder, n in Counter(file.parent for file in FILES.values()).items() if n > 20] == []


def test_there_is_no_import_cycle():
    graph = {name: FILES.keys() & set(imported_by(file)) for name, file in FILES.items()}
    assert "uniloader.config" in graph["uniloader"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


@pytest.mark.parametrize("old", MOVED)
def test_a_released_path_gives_the_very_module_that_moved(old):
    assert f"uniloader.{old}" not in FILES
    module = importlib.import_module(f"uniloader.{old}")
    assert module is importlib.import_module(f"uniloader.{MOVED[old]}")
    assert module.__name__ == module.__spec__.name == f"uniloader.{MOVED[old]}"


def test_a_path_that_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("uniloader.datasets.coco_caption")

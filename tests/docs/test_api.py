"""The public names: each is exported, has a docstring, and is in docs/api.md."""

import importlib
import inspect
import os
import pkgutil
import re
import runpy
import subprocess
import sys
import typing

import pytest

import uniloader
from tests.docs.pages import ROOT, anchors, blocks, links
from uniloader import config, structures
from uniloader.config.registry import BUILT_IN, Registry
from uniloader.inspection.catalogue import paragraphs

GENERATOR, PAGE = ROOT / "tools/api_reference.py", ROOT / "docs/api.md"
PROTOCOLS = {
    config.DATASETS: structures.Dataset,
    config.SAMPLERS: structures.Sampler,
    config.TRANSFORMS: structures.Transform,
    config.TOKENIZERS: structures.Tokenizer,
    config.TASKS: structures.Task,
    config.MIXERS: structures.Mixer,
    config.MODELS: structures.Model,
    config.EVALUATORS: structures.Evaluator,
}


@pytest.fixture(scope="module")
def exported():
    """{path: object} of every name in an `__all__`, found by importing, as the generator does not."""
    names = [module.name for module in pkgutil.walk_packages(uniloader.__path__, "uniloader.")]
    modules = [uniloader, *(importlib.import_module(name) for name in names if not name.endswith("__main__"))]
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in getattr(m, "__all__", ())}


def undocumented_methods(cls):
    """Each under the class that defines it. A docstring of a base class, or of a protocol, counts."""
    protocols = [protocol for registry, protocol in PROTOCOLS.items() if cls in dict(registry).values()]
    for base in (base for base in cls.__mro__ if base.__module__.startswith("uniloader.")):
        for name, member in vars(base).items():
            is_method = inspect.isroutine(member) or isinstance(member, property)
            if is_method and not name.startswith("_"):
                versions = [getattr(c, name) for c in (*cls.__mro__, *protocols) if name in vars(c)]
                if not any(version.__doc__ for version in versions):
                    yield f"{base.__module__}.{base.__name__}.{name}"


def test_the_page_is_current():
    environment = {**os.environ, "PYTHONUTF8": "1"}
    made = subprocess.check_output([sys.executable, GENERATOR], encoding="utf-8", env=environment)
    assert made == PAGE.read_text("utf-8"), "Run `make docs`."
    assert not re.search(r" at 0x|site-packages", made) and str(ROOT) not in made
    assert {block.language for block in blocks(PAGE)} <= {"text", "python", "yaml"}


def test_each_public_object_is_on_the_page_once(exported):
    objects = {(path.rpartition(".")[2], id(value)): value for path, value in exported.items()}
    headings, linked = re.findall(r"^### (\w+)$", PAGE.read_text("utf-8"), re.MULTILINE), links(PAGE)
    expected = []
    for (name, _), value in objects.items():
        if value in BUILT_IN:
            assert linked.count(f"components.md#{name.lower()}") == 1, name
        elif not inspect.ismodule(value):
            expected.append(name)
    assert sorted(headings) == sorted(expected)
    assert {"record", "launch", "uniloaderenginehooks"} <= anchors(PAGE)


def test_each_built_in_component_is_exported_by_its_package(exported):
    registries = [value for value in vars(config).values() if isinstance(value, Registry)]
    paths = {f"{r._package}.{name}": cls for r in registries for name, cls in r if cls in BUILT_IN}
    assert set(paths.values()) == set(BUILT_IN)
    assert [path for path, cls in paths.items() if exported.get(path) is not cls] == []


def test_each_public_name_and_method_has_a_docstring(exported):
    # Only the source shows a constant's docstring, or that a dataclass has none.
    objects = runpy.run_path(str(GENERATOR))["public_objects"]()
    missing = {found.path for found in objects if not found.docstring}
    for value in exported.values():
        if inspect.isclass(value) and not typing.get_origin(value):
            missing.update(undocumented_methods(value))
    assert not missing, "These need a docstring:\n" + "\n".join(sorted(missing))


def test_a_docstrings_sections_become_markdown():
    docstring = (
        "Scale it.\n\n    scale(2)\n\nArgs:\n    x, y: The factors,\n        above 0.\n\n"
        "Returns:\n    The size.\n\nRaises:\n    DataError: It is empty.\n    ConfigError: It is odd."
    )
    assert list(paragraphs(docstring, str)) == [
        "Scale it.",
        "```text\nscale(2)\n```",
        "- `x`, `y`: The factors, above 0.",
        "Returns: The size.",
        "- Raises `DataError`: It is empty.\n- Raises `ConfigError`: It is odd.",
    ]

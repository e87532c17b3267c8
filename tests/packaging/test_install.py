"""Installing into new environments outside the checkout.

They borrow the dependencies from the environment that runs the tests, as torch alone takes gigabytes.
That those are all declared is tested in test_package.py.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """The working tree, without what git ignores."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    for name in (name for name in names if (ROOT / name).is_file()):
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, tmp_path / "source" / name)
    return tmp_path / "source"


def wheel(source):
    """By way of the source distribution, which must therefore be whole too."""
    run(sys.executable, "-c", "from setuptools import build_meta as b; b.build_sdist('dist')", cwd=source)
    (archive,) = source.glob("dist/*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", archive, cwd=source.parent)
    (file,) = source.parent.glob("*.whl")
    with zipfile.ZipFile(file) as built:
        names = set(built.namelist())
    wanted = {f"uniloader/recipes/{recipe.name}" for recipe in source.glob("configs/*.yaml")}
    wanted |= {p.relative_to(source).as_posix() for p in source.glob("uniloader/**/*") if p.is_file()}
    assert "uniloader/py.typed" in wanted and not wanted - names
    return file


def git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "-m",
        "All",
        cwd=source,
    )
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_installed_package_runs_the_demo(package, source, tmp_path):
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python, uniloader = environment / "bin/python", environment / "bin/uniloader"
    # A path in a .pth file is not searched for further ones, so the editable install stays out.
    (site,) = environment.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *options, package(source), cwd=tmp_path)
    shutil.rmtree(source)

    assert run(python, "-c", "import uniloader; print(uniloader.__file__)", cwd=tmp_path).startswith(
        str(site)
    )
    assert "Caption" in run(
        uniloader, "list", "tasks", "--config-file", "uniloader://coco.yaml", cwd=tmp_path
    )
    run(uniloader, "demo", "--output", "demo", "SOLVER.MAX_ITER", 8, cwd=tmp_path)
    results = json.loads((tmp_path / "demo/results.json").read_text())
    assert set(results) == {"caption", "retrieval", "mlm", "scene_graph"}

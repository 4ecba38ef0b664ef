"""The package as users get it: built by pip, and run outside the checkout with no Node."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import Distribution
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from tests.jupyter.client import REPO, WIDGET, Kernel

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
# The dependencies and the build backend are this environment's, so nothing is fetched.
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def without_node(tmp_path_factory):
    """An environment whose PATH holds git and nothing else."""
    folder = tmp_path_factory.mktemp("bin")
    (folder / "git").symlink_to(shutil.which("git"))
    return {**os.environ, "PATH": str(folder)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree's package."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(REPO / "trainwidget", folder / "trainwidget")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPO / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", *author, "-c", "commit.gpgsign=false", "commit", "-m", "Test", cwd=folder)
    return folder


def wheel(source, folder, environment):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source, env=environment)
    return next(folder.glob("*.whl"))


def git_url(source, _folder, _environment):
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_an_installed_copy_trains_and_is_steered(origin, source, without_node, tmp_path):
    site = tmp_path / "site"
    package = origin(source, tmp_path, without_node)
    call(*PIP, "install", *OFFLINE, "--target", site, package, env=without_node)

    def files(root):
        found = (path for path in (root / "trainwidget").rglob("*") if path.is_file())
        return {path.relative_to(root) for path in found if path.suffix != ".pyc"}

    assert files(site) == files(source) > {Path("trainwidget/py.typed")}
    assert_accepts_the_old_stacks(Distribution.at(next(site.glob("*.dist-info"))))

    kernel = Kernel(tmp_path, PYTHONPATH=str(site), PATH=without_node["PATH"])
    try:
        assert Path(kernel.value("tw.__file__")).is_relative_to(site)
        cell = kernel.submit("run = make().fit(data, data, epochs=20, paused=True)")
        kernel.click("Resume")
        kernel.finish(cell)
        assert any(WIDGET in each["data"] for each in kernel.published("display_data", cell))
        assert kernel.value("run.history.epochs[-1]['valid/accuracy']") > 0.9
    finally:
        kernel.close()


def assert_accepts_the_old_stacks(distribution):
    """Installing must not force an upgrade of the Jupyter that a user already has."""
    stacks = (REPO / "tests/jupyter/stacks").glob("*.txt")
    pins = [line.split("==") for s in stacks for line in s.read_text().split() if "==" in line]
    wanted = [need for need in map(Requirement, distribution.requires) if need.marker is None]
    checked = [(need, pin) for need in wanted for name, pin in pins if name == need.name]
    assert {need.name for need, _ in checked} >= {"ipywidgets", "anywidget"}
    assert [(need, pin) for need, pin in checked if pin not in need.specifier] == []


def test_the_line_for_colab_leaves_its_jupyter_alone():
    tomllib = pytest.importorskip("tomllib")
    (extra,) = re.findall(r"%pip install \S+\[(\w+)\]", (REPO / "docs/notebooks.md").read_text())
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"][extra]
    assert_accepts_the_old_stacks(SimpleNamespace(requires=lines))
    assert {"jupyterlab", "trainwidget"}.isdisjoint(Requirement(each).name for each in lines)

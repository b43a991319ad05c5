"""The notebooks' first cell, which the other tests skip, since they have the package."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import nbclient
import nbformat
import pytest
from helpers import ROOT

CHECK = """
import jax
import purejaxppo as pj
print(pj.__file__, pj.Hyper(lr=2.0).lr * jax.jit(lambda x: x.sum())(jax.numpy.arange(4)), end="")
"""
TRAIN = "assert pj.run('cartpole', total_steps=20_000).summary.eval_return[0] > 30"


def published(folder):
    """A git repository of the files as they are now."""
    shutil.copytree(
        ROOT / "purejaxppo", folder / "purejaxppo", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]:
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


@pytest.fixture
def python(tmp_path, monkeypatch):
    """That of a new environment, which a notebook's kernel then runs in."""
    venv.create(tmp_path / "venv", symlinks=os.name != "nt")
    python = Path(sysconfig.get_path("scripts", "venv", {"base": tmp_path / "venv"}), "python")
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PIP_COMPILE", "false")
    return python


def run_the_cell(folder, *later_cells):
    """Beside a clone, which Python would take for a package, as in Colab after `git clone`."""
    notebook = nbformat.read(ROOT / "notebooks/quickstart.ipynb", as_version=4)
    [cell] = [cell for cell in notebook.cells if "%pip install" in cell.source]
    address = published(folder / "purejaxppo")
    cell.source = cell.source.replace('SOURCE = ".."', f"SOURCE = {address!r}")
    notebook.cells = [cell, *map(nbformat.v4.new_code_cell, (CHECK, *later_cells))]
    nbclient.execute(notebook, cwd=folder, timeout=1800)
    place, _, result = notebook.cells[1].outputs[-1].text.rpartition(" ")
    assert Path(place).is_relative_to(folder / "venv")
    assert float(result) == 12


def test_it_installs_the_package_from_a_git_url(python, tmp_path, monkeypatch):
    """With the dependencies of this environment, so that it needs no network."""
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "venv"}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip reads this one the wrong way round
    run_the_cell(tmp_path)


@pytest.mark.skipif(not os.environ.get("CLEAN_INSTALL"), reason="It downloads: set CLEAN_INSTALL=1")
def test_it_leaves_a_working_jax_where_the_newest_was_installed(python, tmp_path):
    subprocess.run([python, "-m", "ensurepip"], check=True, capture_output=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "ipykernel", "jax"], check=True)
    run_the_cell(tmp_path, TRAIN)
    subprocess.run([python, "-m", "pip", "check"], check=True)

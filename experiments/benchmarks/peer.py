"""The folder that holds rejax and its older gymnax, beside our own jax."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from experiments.benchmarks.hardware import ROOT

_PACKAGES = ROOT / "experiments/benchmarks/peer.txt"
# The contenders share one GPU, so none may claim its memory ahead.
_ENVIRONMENT = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def add_flag(parser: argparse.ArgumentParser) -> None:
    default = ROOT / f".venv-rejax-{sys.version_info.major}.{sys.version_info.minor}"
    parser.add_argument("--peer", type=Path, default=default, help="rejax's folder; filled if new")


def install(folder: Path) -> None:
    if not (folder / "rejax").exists():
        how: Any = ["install", "--quiet", "--no-deps", "--target", folder, "-r", _PACKAGES]
        subprocess.run([sys.executable, "-m", "pip", *how], check=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def environment(folder: Path | None) -> dict[str, str]:
    """For a contender's process, with the peer's folder first if it needs that."""
    paths = [str(folder.resolve()) if folder else None, os.environ.get("PYTHONPATH")]
    return _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

"""An earlier commit's package, to race today's against."""

import argparse
import compileall
import io
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path

from experiments.benchmarks import peer
from experiments.benchmarks.hardware import ROOT

COMMIT = "6773d26"


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--release", default=COMMIT, help="The commit that the release is.")


def environment(commit: str) -> dict[str, str]:
    """For a process that imports that commit's package in place of the working tree's."""
    env = peer.environment(_checked_out(commit))
    # Python would put the current folder first. The benchmarks in it come last instead.
    return env | {"PYTHONSAFEPATH": "1", "PYTHONPATH": f"{env['PYTHONPATH']}{os.pathsep}{ROOT}"}


def _checked_out(commit: str) -> Path:
    folder = ROOT / ".releases" / os.fsdecode(_git("rev-parse", commit)).strip()
    if folder.exists():
        return folder
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        unpacked = Path(temporary, "release")  # so that it appears whole or not at all
        with tarfile.open(fileobj=io.BytesIO(_git("archive", commit, "purejaxppo"))) as archive:
            archive.extractall(unpacked, filter="data")
        compileall.compile_dir(unpacked, quiet=1)  # or its first timing would include this
        unpacked.rename(folder)
    return folder


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=ROOT)

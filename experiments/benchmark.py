"""Speed and memory beside rejax, at equal work: python -m experiments.benchmark"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from experiments import workloads
from experiments.hardware import ROOT, describe_hardware, record

CONTENDERS = ("command", "library", "rejax")
# rejax needs an older gymnax. In a folder of their own, the two share our jax and its plugins.
PEER_PACKAGES = ("rejax==0.1.3", "gymnax==0.0.9")


def measure(work: workloads.Workload, repeats: int, peer: Path) -> dict[str, Any]:
    """The contenders take turns, so that a machine's changing load falls on all alike."""
    processes = {name: _start(name, work, peer) for name in CONTENDERS}
    speeds: dict[str, list[int]] = {name: [] for name in CONTENDERS}
    for _ in range(repeats):
        for name, process in processes.items():
            print(file=process.stdin, flush=True)
            speeds[name].append(round(work.seeds * work.steps_a_seed / _answer(process)))

    result: dict[str, Any] = {"workload": work._asdict()}
    for name, process in processes.items():
        median = statistics.median(speeds[name])
        result[name] = {
            "steps_per_second": median,
            "ratio_to_rejax": round(median / statistics.median(speeds["rejax"]), 2),
            **json.loads(process.communicate()[0]),
            "runs": speeds[name],
        }
    return result


def _start(name: str, work: workloads.Workload, peer: Path) -> "subprocess.Popen[str]":
    env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    if name == "rejax":
        env["PYTHONPATH"] = str(peer.resolve())
    line = [sys.executable, "-m", "experiments.contenders", name, json.dumps(work)]
    pipe = subprocess.PIPE
    process = subprocess.Popen(line, cwd=ROOT, env=env, stdin=pipe, stdout=pipe, text=True)
    _answer(process)
    return process


def _answer(process: Any) -> Any:
    return json.loads(process.stdout.readline() or sys.exit(f"{process.args[3]} failed."))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads.CPU, default=workloads.CPU)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--peer", type=Path, default=ROOT / ".venv-rejax", help="rejax's folder")
    parser.add_argument("--out", type=Path, default=ROOT / "experiments/results")
    given = parser.parse_args()
    if not (given.peer / "rejax").exists():
        install = ["install", "--quiet", "--no-deps", "--target", given.peer, *PEER_PACKAGES]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share one GPU
    sizes = workloads.CPU if describe_hardware()["platform"] == "cpu" else workloads.ACCELERATOR
    for name in given.workloads:
        result = measure(sizes[name], given.repeats, given.peer)
        record("speed", name, result, given.out)
        for contender in CONTENDERS:
            figures = {key: value for key, value in result[contender].items() if key != "runs"}
            print(f"{name:6}{contender:8}", *(f"{k}={v:,}" for k, v in figures.items()), flush=True)


if __name__ == "__main__":
    main()

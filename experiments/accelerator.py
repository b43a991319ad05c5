"""Checks, the comparison and profiles, offline and in time: python -m experiments.accelerator"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from experiments.benchmarks.checks import CHECKS
from experiments.benchmarks.hardware import ROOT, describe_hardware
from experiments.benchmarks.speed import add_shared_flags
from experiments.benchmarks.workloads import COMPARED, CPU, ROBOTS

_CORES_A_COMPILER = 2


def stages(given: argparse.Namespace, hardware: dict[str, Any]) -> Iterator[dict[str, list[Any]]]:
    """The most important first. A stage's commands run together, and each saves its own result."""
    # A TPU admits one process.
    at_once = 1 if hardware["platform"] == "tpu" else max(hardware["cores"] // _CORES_A_COMPILER, 1)
    out = ["--out", given.out.resolve()]

    def race(name: str, *contenders: str) -> dict[str, list[Any]]:
        line = ["experiments.benchmarks.speed", "--peer", given.peer.resolve(), *out]
        line += ["--repeats", str(given.repeats), "--at-once", str(at_once), "--workloads", name]
        only = ["--contenders", *contenders] if contenders else []
        return {f"{name}: {', '.join(contenders) or 'all'}": line + only}

    def checks(names: list[str]) -> Iterator[dict[str, list[Any]]]:
        for first in range(0, len(names), at_once):
            line = ["experiments.benchmarks.checks", *out, "--only"]
            yield {name: [*line, name] for name in names[first : first + at_once]}

    yield race("seeds", "command", "rejax")
    yield from checks(list(CHECKS)[:2])
    yield from (race(name, "command", "rejax") for name in COMPARED if name != "seeds")
    yield race("hopper", "command")
    yield from checks(list(CHECKS)[2:])
    yield from map(race, [*COMPARED[::-1], *ROBOTS])
    yield from (race(name) for name in CPU if name not in (*COMPARED, *ROBOTS))


def run_together(lines: dict[str, list[Any]], deadline: float) -> dict[str, str]:
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # they share the card
    if time.monotonic() >= deadline:
        return dict.fromkeys(lines, "out of time")
    processes = {
        name: subprocess.Popen(
            [sys.executable, "-m", *line], cwd=ROOT, env=env, start_new_session=True
        )
        for name, line in lines.items()
    }
    outcomes = {}
    try:
        for name, process in processes.items():
            try:
                outcomes[name] = "failed" if process.wait(deadline - time.monotonic()) else "done"
            except subprocess.TimeoutExpired:
                outcomes[name] = "out of time"
    finally:
        for process in processes.values():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its contenders too
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8.75)
    parser.add_argument("--skip", type=int, default=0, help="Stages that an earlier call finished.")
    add_shared_flags(parser, repeats=3)
    given, started = parser.parse_args(), time.monotonic()
    if not all((given.peer / name).exists() for name in ("rejax", "gymnax")):
        parser.error(f"{given.peer} needs rejax 0.1.3 and gymnax 0.0.9: see docs/speed.md")
    outcomes: dict[str, str] = {}
    for i, lines in list(enumerate(stages(given, describe_hardware())))[given.skip :]:
        outcomes |= run_together(lines, started + 60 * given.minutes)
        print(*(f"{name}: {outcomes[name]}" for name in lines), sep="\n", flush=True)
        if "out of time" in outcomes.values():
            print(f"For the rest, run it again with --skip {i}.")
            break
    raise SystemExit("failed" in outcomes.values())


if __name__ == "__main__":
    main()

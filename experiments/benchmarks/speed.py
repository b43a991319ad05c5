"""Speed and memory beside the peers, at equal work: python -m experiments.benchmarks.speed"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks import peer, profile, release, workloads
from experiments.benchmarks.hardware import RESULTS, ROOT, describe_hardware, in_own_process, record


class Contender(NamedTuple):
    program: str  # a function in contenders.py, or sb3
    settings: dict[str, Any] = {}  # noqa: RUF012
    xla_flags: str = ""
    is_release: bool = False


# A loop then runs as one CUDA graph, and the host launches none of its kernels.
_GRAPHS = (
    "--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE,CONDITIONAL,"
    "DYNAMIC_SLICE_FUSION --xla_gpu_graph_min_graph_size=1 "
    "--xla_gpu_command_buffer_unroll_loops=true"
)
CONTENDERS = {
    "command": Contender("command"),
    "release": Contender("command", is_release=True),
    "library": Contender("library"),
    "rejax": Contender("rejax"),
    "plain": Contender("command", {"kernels": "plain"}),
    "brax": Contender("brax"),
    "sb3": Contender("sb3"),
    "bfloat16": Contender("command", {"compute_dtype": "bfloat16"}),
    "mingru": Contender("command", {"memory": "mingru"}),
    "command, graphs": Contender("command", xla_flags=_GRAPHS),
    "rejax, graphs": Contender("rejax", xla_flags=_GRAPHS),
}


def lineup(workload: str, platform: str) -> list[str]:
    earlier = ["release"] if platform == "cpu" else []
    return ["command", *earlier, *_rivals(workload, platform)]


def _rivals(workload: str, platform: str) -> list[str]:
    is_cpu = platform == "cpu"
    if workload in workloads.BASELINES:
        return ["rejax"]
    if workload in workloads.ROBOTS:
        return ["brax"]
    if workload not in workloads.COMPARED:
        return ["mingru"] if workload == "gru" else []
    if is_cpu:
        return ["library", "plain", "rejax"]
    graphs = [name for name, each in CONTENDERS.items() if each.xla_flags and platform == "gpu"]
    return ["rejax", "bfloat16", *graphs]


def race(
    work: workloads.Workload,
    names: Sequence[str],
    peers: Path,
    repeats: int,
    at_once: int = 1,
    commit: str = release.COMMIT,
) -> dict[str, Any]:
    """Each contender's speeds. Up to `at_once` compile together, and none while one is timed."""
    # A TPU admits one process, so there each contender has all its turns before the next starts.
    alone = describe_hardware()["platform"] == "tpu"
    result: dict[str, Any] = {"workload": work._asdict()}
    failures: dict[str, str] = {}

    def start(name: str) -> "subprocess.Popen[str]":
        return _start(CONTENDERS[name], work, peers, commit)

    for heat in [[name] for name in names] if alone else [names]:
        result |= _Heat(work, heat, start, at_once, failures).run(repeats)
    if "release" in result:
        result["release"]["commit"] = commit
    return result | ({"failed": failures} if failures else {})


class _Heat:
    """Contenders that are ready together, each in its own process."""

    def __init__(
        self,
        work: workloads.Workload,
        names: Sequence[str],
        start: Callable[[str], "subprocess.Popen[str]"],
        at_once: int,
        failures: dict[str, str],
    ) -> None:
        self._work, self._failures = work, failures
        self._processes: dict[str, Any] = {}
        for first in range(0, len(names), at_once):
            starting = names[first : first + at_once]
            self._processes |= {name: start(name) for name in starting}
            for name in starting:
                self._answer(name)

    def run(self, repeats: int) -> dict[str, Any]:
        """They take turns, so that a machine's changing load falls on all alike."""
        speeds: dict[str, list[int]] = {name: [] for name in self._processes}
        for _ in range(1 + repeats):
            for name in list(self._processes):
                if seconds := self._answer(name, "time"):
                    steps = self._work.seeds * self._work.steps_a_seed
                    speeds[name].append(round(steps / seconds))

        result: dict[str, Any] = {}
        for name in list(self._processes):
            runs = speeds[name][1:]  # the first warms it up
            facts = self._answer(name, "finish") or {}
            result[name] = {"steps_per_second": statistics.median(runs), "runs": runs} | facts
        for process in self._processes.values():
            process.wait()
        return result

    def _answer(self, name: str, request: str | None = None) -> Any:
        """None from a contender that has died, which leaves the race to the others."""
        process = self._processes[name]
        if request and process.poll() is None:
            print(request, file=process.stdin, flush=True)
        if line := process.stdout.readline():
            return json.loads(line)
        self._failures[name] = f"exit status {self._processes.pop(name).wait()}"
        return None


def add_shared_flags(parser: argparse.ArgumentParser, repeats: int) -> None:
    parser.add_argument("--repeats", type=int, default=repeats)
    peer.add_flag(parser)
    parser.add_argument("--out", type=Path, default=RESULTS)


def _start(
    contender: Contender, work: workloads.Workload, peers: Path, commit: str
) -> "subprocess.Popen[str]":
    env = peer.environment(peers if contender.program == "rejax" else None)
    if contender.is_release:
        env = release.environment(commit)
    env["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    if contender.xla_flags:
        env["XLA_FLAGS"] = f"{env.get('XLA_FLAGS', '')} {contender.xla_flags}".strip()
    line = [sys.executable, "-m", "experiments.benchmarks.contenders", contender.program]
    if contender.program == "sb3":
        line[:3] = str(peers / "bin/python"), "-m", "experiments.benchmarks.sb3"
    line += map(json.dumps, [work, contender.settings])
    pipe = subprocess.PIPE
    return subprocess.Popen(line, cwd=ROOT, env=env, stdin=pipe, stdout=pipe, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every = workloads.for_platform("cpu")
    parser.add_argument("--workloads", nargs="+", choices=every, default=every)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--at-once", type=int, default=1, help="How many compile side by side.")
    add_shared_flags(parser, repeats=7)
    release.add_flag(parser)
    given = parser.parse_args()
    peer.install(given.peer)
    platform, has_failed = describe_hardware()["platform"], False
    for name in given.workloads:
        names = [each for each in lineup(name, platform) if each in given.contenders]
        work = workloads.for_platform(platform)[name]
        result = race(work, names, given.peer, given.repeats, given.at_once, given.release)
        if name in workloads.COMPARED:  # kept with each, as they may be rerun on another machine
            result["peak_gigaflops"] = in_own_process(profile.__name__, "peak_gigaflops")
        record("speed", name, result, given.out, by_jax_version=platform == "cpu")
        for each in result.keys() & {*CONTENDERS, "failed"}:
            print(name, each, result[each], flush=True)
        has_failed |= "failed" in result
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()

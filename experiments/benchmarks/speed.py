"""Speed and memory beside the peers, at equal work: python -m experiments.benchmarks.speed"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks import peer, profile, workloads
from experiments.benchmarks.hardware import RESULTS, ROOT, describe_hardware, record


class Contender(NamedTuple):
    program: str  # a function in contenders.py, or sb3
    settings: dict[str, Any] = {}  # noqa: RUF012
    xla_flags: str = ""


# A loop then runs as one CUDA graph, and the host launches none of its kernels.
_GRAPHS = (
    "--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE,CONDITIONAL,"
    "DYNAMIC_SLICE_FUSION --xla_gpu_graph_min_graph_size=1 "
    "--xla_gpu_command_buffer_unroll_loops=true"
)
CONTENDERS = {
    "command": Contender("command"),
    "library": Contender("library"),
    "rejax": Contender("rejax"),
    "sb3": Contender("sb3"),
    "fused": Contender("command", {"kernels": "fused"}),
    "bfloat16": Contender("command", {"compute_dtype": "bfloat16"}),
    "mingru": Contender("command", {"memory": "mingru"}),
    "command, graphs": Contender("command", xla_flags=_GRAPHS),
    "fused, graphs": Contender("command", {"kernels": "fused"}, _GRAPHS),
    "rejax, graphs": Contender("rejax", xla_flags=_GRAPHS),
}


def lineup(workload: str, platform: str) -> list[str]:
    if workload not in workloads.COMPARED:
        fuses = platform == "gpu" and workload in ("agents", "brax")
        return ["command"] + ["mingru"] * (workload == "recurrent") + ["fused"] * fuses
    if platform == "gpu":
        graphs = [name for name, each in CONTENDERS.items() if each.xla_flags]
        return ["command", "rejax", "fused", "bfloat16", *graphs]
    return ["command", "library", "rejax"]


class Race:
    """One workload's contenders, each in its own process. They begin to compile at once."""

    def __init__(
        self, work: workloads.Workload, names: Sequence[str], peers: Path, side_by_side: bool
    ) -> None:
        self._work, self._failures = work, dict[str, Any]()
        self._processes: dict[str, Any] = {}
        self._compiling: set[str] = set()
        for name in names:
            self._processes[name] = _start(CONTENDERS[name], work, peers)
            self._compiling.add(name)
            if not side_by_side:
                self.wait_until_compiled()

    def wait_until_compiled(self) -> None:
        while self._compiling:
            self._answer(self._compiling.pop())

    def run(self, repeats: int) -> dict[str, Any]:
        """The contenders take turns, so that a machine's changing load falls on all alike."""
        self.wait_until_compiled()
        speeds: dict[str, list[int]] = {name: [] for name in self._processes}
        for _ in range(1 + repeats):
            for name in list(self._processes):
                if seconds := self._answer(name, "time"):
                    steps = self._work.seeds * self._work.steps_a_seed
                    speeds[name].append(round(steps / seconds))

        result: dict[str, Any] = {"workload": self._work._asdict()}
        for name in list(self._processes):
            runs = speeds[name][1:]  # the first warms it up
            facts = self._answer(name, "finish") or {}
            result[name] = {"steps_per_second": statistics.median(runs), "runs": runs} | facts
        for process in self._processes.values():
            process.wait()
        return result | ({"failed": self._failures} if self._failures else {})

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


def _start(contender: Contender, work: workloads.Workload, peers: Path) -> "subprocess.Popen[str]":
    env = peer.environment(peers if contender.program == "rejax" else None)
    env["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    if contender.xla_flags:
        env["XLA_FLAGS"] = f"{env.get('XLA_FLAGS', '')} {contender.xla_flags}".strip()
    line = [sys.executable, "-m", "experiments.benchmarks.contenders", contender.program]
    if contender.program == "sb3":
        line[:3] = str(peers / "bin/python"), "-m", "experiments.benchmarks.sb3"
    line += [json.dumps(work), json.dumps(contender.settings)]
    pipe = subprocess.PIPE
    return subprocess.Popen(line, cwd=ROOT, env=env, stdin=pipe, stdout=pipe, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads.CPU, default=workloads.CPU)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument(
        "--side-by-side", action="store_true", help="Compile all at once, and then time each alone."
    )
    add_shared_flags(parser, repeats=7)
    given = parser.parse_args()
    peer.install(given.peer)
    platform = describe_hardware()["platform"]

    def start(name: str) -> Race:
        names = [each for each in lineup(name, platform) if each in given.contenders]
        return Race(workloads.for_platform(platform)[name], names, given.peer, given.side_by_side)

    races = {name: start(name) for name in given.workloads if given.side_by_side}
    for race in races.values():
        race.wait_until_compiled()  # so that no compiler competes with a timing
    has_failed = False
    for name in given.workloads:
        result = (races.get(name) or start(name)).run(given.repeats)
        if name in workloads.COMPARED:  # kept with each, as they may be rerun on another machine
            result["peak_gigaflops"] = profile.peak_gigaflops()
        record("speed", name, result, given.out, by_jax_version=platform == "cpu")
        for each in result.keys() & {*CONTENDERS, "failed"}:
            print(name, each, result[each], flush=True)
        has_failed |= "failed" in result
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()

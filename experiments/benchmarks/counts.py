"""Kernels and buffers on an H100, counted without one: python -m experiments.benchmarks.counts"""

import argparse
import json
import math
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from experiments.benchmarks import peer, workloads
from experiments.benchmarks.hardware import RESULTS, ROOT, save_result

# No other loop has this many trips, so it marks the loop over iterations.
_ITERATIONS = 7
_ON_NO_CARD = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
_LOG_THE_ASSEMBLER = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "subprocess_compilation=3"}
_SPILLS = re.compile(r"Function properties for fused_\w+\n.* (\d+) bytes spill stores")
# By workload: the programs beside the plain one. The fused update covers dense networks.
PROGRAMS = dict.fromkeys(workloads.COMPARED, ("rejax", "fused")) | {
    "recurrent": ("mingru",),
    "cnn": (),
    "agents": ("fused",),
    "brax": ("fused", "fused_256"),
}
_WORKLOADS = workloads.ACCELERATOR | {
    "brax": workloads.ACCELERATOR["hopper"]._replace(more={})  # without LayerNorm or normalisers
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {"kernels": "plain"},
    "fused": {"kernels": "fused"},
    "mingru": {"memory": "mingru"},
    "fused_256": {"kernels": "fused", "hidden": (256, 256), "layer_norm": True},
}


def count(workload: str, program: str) -> dict[str, Any]:
    """Of a whole `train` under `vmap`, from keys to parameters, as the benchmark's peers run."""

    from experiments.benchmarks import contenders, h100
    from purejaxppo.kernels.target import compiling_for

    work = _WORKLOADS[workload]._replace(iterations=_ITERATIONS)
    train: Callable[..., Any] = (
        contenders.rejax_train(work)
        if program == "rejax"
        else contenders.library_train(work, _SETTINGS[program])
    )
    with compiling_for("cuda", card="absent"):
        compiled = h100.compile_for_h100(*contenders.over_seeds(train, work))
    # Loops of one trip, such as rejax's over evaluations, don't count.
    found = h100.kernels_in(compiled.as_text())
    loops = Counter(tuple(trips for trips in at if trips > 1) for at, _ in found)
    inner = {at[1:]: kernels for at, kernels in loops.items() if at[:1] == (_ITERATIONS,)}
    return {
        "kernels": sum(math.prod(at) * kernels for at, kernels in inner.items()),
        "by_loop": {" x ".join(map(str, at)) or "once": kernels for at, kernels in inner.items()},
        "buffers_mb": round(contenders.buffer_bytes(compiled) / 1e6, 1),
    }


def count_apart(workload: str, program: str, peers: Path) -> dict[str, Any]:
    """In a process of its own: rejax needs another gymnax, and only XLA's log shows spills."""
    line = [sys.executable, "-m", "experiments.benchmarks.counts", "--one", workload, program]
    env = peer.environment(peers if program == "rejax" else None) | _ON_NO_CARD | _LOG_THE_ASSEMBLER
    done = subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{workload}, {program}: {done.stderr[-2000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    if program.startswith("fused"):
        result["spilled_bytes"] = max(map(int, _SPILLS.findall(done.stderr)))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    peer.add_flag(parser)
    parser.add_argument("--out", type=Path, default=RESULTS)
    given = parser.parse_args()
    if given.one:
        return print(json.dumps(count(*given.one)))
    import jax

    peer.install(given.peer)
    for name in given.workloads:
        result: dict[str, Any] = {"jax": jax.__version__}
        for program in ("plain", *PROGRAMS[name]):
            result[program] = count_apart(name, program, given.peer)
            print(name, program, result[program], flush=True)
        save_result(given.out / "counts-h100.json", name, result)
    return None


if __name__ == "__main__":
    main()

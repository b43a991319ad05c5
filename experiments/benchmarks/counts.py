"""Kernels and buffers on an H100, counted without one: python -m experiments.benchmarks.counts"""

import argparse
import json
import math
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
# By workload: the programs beside the plain one.
PROGRAMS = dict.fromkeys(workloads.COMPARED, ("rejax",)) | {
    "gru": ("mingru",),
    "cnn": (),
    "agents": (),
    "brax": (),
}
_WORKLOADS = workloads.ACCELERATOR | {
    "brax": workloads.ACCELERATOR["hopper"]._replace(more={})  # without LayerNorm or normalisers
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {"kernels": "plain"},
    "mingru": {"memory": "mingru"},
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
    with compiling_for("cuda"):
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
    """In a process of its own, since rejax needs another gymnax."""
    line = [sys.executable, "-m", "experiments.benchmarks.counts", "--one", workload, program]
    env = peer.environment(peers if program == "rejax" else None) | _ON_NO_CARD
    done = subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{workload}, {program}: {done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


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

"""What a run's folder costs, and how a run grows with its members.

    python -m experiments.benchmarks.overhead

`bare` is `jit(vmap(ppo.train))` with JAX's defaults. `placed` is the same call with its members
sharded and batched as the command has them, which leaves logging as the one difference.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from experiments.benchmarks.hardware import RESULTS, ROOT, peak_megabytes, record
from purejaxppo.runner.devices import count_cores

# Small rollouts, which give many rows of metrics for the work done.
SETTINGS: dict[str, Any] = {
    "num_envs": 4,
    "rollout_steps": 128,
    "minibatches": 4,
    "activation": "tanh",
    "layer_norm": False,
}
BATCH_STEPS = 512


def command(members: int, iterations: int) -> dict[str, float]:
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    flags += [f"--seeds={members}", f"--total-steps={iterations * BATCH_STEPS}", "--json"]
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "purejaxppo", "train", "CartPole-v1", *flags, "--out", folder]
        started = time.perf_counter()
        process: Any = subprocess.Popen(line, stdout=subprocess.PIPE)
        speed = json.load(process.stdout)["steps_per_second"]
        usage = os.wait4(process.pid, 0)[2]
        return {
            "train_seconds": round(members * iterations * BATCH_STEPS / speed, 1),
            "process_seconds": round(time.perf_counter() - started, 1),
            "process_peak_mb": peak_megabytes(usage),
            "folder_mb": round(sum(p.stat().st_size for p in Path(folder).rglob("*")) / 1e6),
        }


def library(members: int, iterations: int, is_placed: bool) -> float:
    code = f"from {__spec__.name} import _time_library as f; f({members}, {iterations})"
    env = os.environ | ({"JAX_NUM_CPU_DEVICES": str(count_cores())} if is_placed else {})
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env))


def _time_library(members: int, iterations: int) -> None:
    import jax

    import purejaxppo as pj

    ppo = pj.PPO("CartPole-v1", pj.Config(total_steps=iterations * BATCH_STEPS, **SETTINGS))
    keys, train = jax.random.split(jax.random.key(0), members), jax.vmap(ppo.train)
    if jax.device_count() > 1:
        mesh, spec = jax.sharding.Mesh(jax.devices(), ("members",)), jax.P("members")
        in_turn = partial(jax.lax.map, ppo.train, batch_size=4)
        train = jax.shard_map(in_turn, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    program = jax.jit(train).lower(keys).compile()
    started = time.perf_counter()
    jax.block_until_ready(program(keys))
    print(round(time.perf_counter() - started, 1))


def measure_overhead(members: int, iterations: int, repeats: int) -> dict[str, Any]:
    seconds: dict[str, list[float]] = {"command": [], "placed": []}
    for _ in range(repeats):
        seconds["command"].append(command(members, iterations)["train_seconds"])
        seconds["placed"].append(library(members, iterations, is_placed=True))
    seconds["bare"] = [library(members, iterations, is_placed=False)]
    medians = {name: statistics.median(runs) for name, runs in seconds.items()}
    ratios = {
        f"command_over_{n}": round(medians["command"] / medians[n], 3) for n in ("placed", "bare")
    }
    return {"members": members, "iterations": iterations, "seconds": seconds} | ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=600, help="enough for about a minute")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=RESULTS)
    given = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    growth = {str(members): command(members, 20) for members in (100, 300, 1000)}
    record("runs", "growth", {"iterations": 20, "by_members": growth}, given.out)
    overhead = measure_overhead(64, given.iterations, given.repeats)
    record("runs", "overhead", overhead, given.out)
    print(growth, overhead, sep="\n")


if __name__ == "__main__":
    main()

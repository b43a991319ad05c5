"""Changes with published evidence, each beside the defaults.

    python -m experiments.benchmarks.changes

Each is tried at two learning rates, since a change may only move the best one.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import purejaxppo as pj
from experiments.benchmarks.hardware import RESULTS, ROOT, record
from purejaxppo.runner import machine

_GRID = {"num_envs": 64, "rollout_steps": 64, "minibatches": 8, "activation": "relu"}
_MANY_ENVS = {"num_envs": 256, "rollout_steps": 8, "minibatches": 8}
# Budgets that end while the defaults are still learning, so that a change can show.
TASKS: dict[str, dict[str, Any]] = {
    "Acrobot-v1": {"total_steps": 50_000, "seeds": 8},
    "Pendulum-v1": {"total_steps": 150_000, "seeds": 8, **_MANY_ENVS},
    "Reacher-misc": {"total_steps": 150_000, "seeds": 8},
    "Breakout-MinAtar": {"total_steps": 300_000, "seeds": 4, "encoder": "flatten", **_GRID},
}
CHANGES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "value clipping": {"value_clip": 0.2},
    "initial_std 0.5": {"initial_std": 0.5},
    "LayerNorm": {"layer_norm": True},
    "staggered episodes": {"stagger": True},
    "Muon": {"optimizer": "muon"},
}
_RATES = [1e-3, 5e-3]
_FIRST_SEED = 500


def returns_at_the_better_rate(env: str, change: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        run = pj.run(
            env, seed=_FIRST_SEED, sweep={"lr": _RATES}, out=folder, **TASKS[env], **change
        )
    by_rate = run.summary.groupby("lr").eval_return
    best = by_rate.mean().idxmax()
    return {"lr": best, "eval_returns": by_rate.get_group(best).round(2).tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHANGES, default=CHANGES)
    parser.add_argument("--envs", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--out", type=Path, default=RESULTS)
    given = parser.parse_args()
    machine.configure()
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True)
    for env in given.envs:
        is_discrete = not pj.make(env).action_space.shape
        for name in given.only:
            if not (is_discrete and "initial_std" in CHANGES[name]):
                result = returns_at_the_better_rate(env, CHANGES[name])
                about = {"env": env, "change": name, "commit": commit.strip()}
                record("changes", f"{env}, {name}", about | result, given.out)
                print(env, name, result, flush=True)


if __name__ == "__main__":
    main()

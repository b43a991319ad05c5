"""A search for better defaults, and the trial of its winner on tasks and seeds that it never saw.

    python -m experiments.benchmarks.defaults search
    python -m experiments.benchmarks.defaults trial

A task is a preset's environment. Every contender takes the same number of steps in it.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from experiments.benchmarks.hardware import RESULTS, record
from experiments.benchmarks.scores import RUNS, by_setting, random_play, train, written_settings
from purejaxppo.config import settings_of

# Discrete, continuous, images, a robot, and several agents. The default budget is 500,000 steps.
SEARCHED = {
    "acrobot": 200_000, "pendulum": 200_000, "breakout": 100_000, "hopper": 200_000,
    "simple_spread": 200_000,
}  # fmt: skip
# Long enough for a preset with large batches to get going, or the defaults would be flattered.
UNSEEN = {
    "cartpole": 32_768, "mountaincar": 500_000, "mountaincar_continuous": 5_000_000,
    "space_invaders": 1_000_000, "inverted_pendulum": 500_000, "walker2d": 3_000_000,
    "smax_3m": 250_000, "halfcheetah": 2_000_000, "ant": 2_000_000,
}  # fmt: skip
GRID: dict[str, list[Any]] = {
    "optimizer": ["adam", "muon"],
    "activation": ["tanh", "silu"],
    "layer_norm": [False, True],
    "lr": [1e-3, 3e-3],
}
# With silu or the higher lr too, some seeds never learn mountaincar_continuous.
CANDIDATE = {"layer_norm": True}


def _flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}={json.dumps(x)}" for name, x in settings.items()]


def _untuned(name: str, flags: list[str], runs: Path) -> dict[str, list[float]]:
    written = written_settings(name)
    options = [f"--env-options.{key}={x}" for key, x in written.get("env_options", {}).items()]
    return by_setting(train(name, written["env"], [*options, *flags], runs), "eval_return")


def search(name: str, runs: Path) -> dict[str, Any]:
    flags = _flags({"total_steps": SEARCHED[name], "seed": 500, "seeds": 3})
    flags += [f"--sweep={key}={','.join(map(json.dumps, x))}" for key, x in GRID.items()]
    return {"steps": SEARCHED[name], "eval_returns": _untuned(name, flags, runs)}


def trial(name: str, runs: Path) -> dict[str, Any]:
    flags = _flags({"total_steps": UNSEEN[name], "seeds": 4})
    today = {key: settings_of("ppo")[key].default for key in CANDIDATE}
    return {
        "steps": UNSEEN[name],
        "random_play": random_play(name, None),
        "defaults": _untuned(name, [*flags, *_flags(today)], runs)["all"],
        "candidate": _untuned(name, [*flags, *_flags(CANDIDATE)], runs)["all"],
        "preset": by_setting(train(name, name, flags, runs), "eval_return")["all"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["search", "trial"])
    parser.add_argument("--only", nargs="+", choices=[*SEARCHED, *UNSEEN])
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--runs", type=Path, default=RUNS)
    given = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # this process shares the GPU
    measure, tasks = (search, SEARCHED) if given.stage == "search" else (trial, UNSEEN)
    for name in (name for name in tasks if name in (given.only or tasks)):
        result = measure(name, given.runs)
        record(f"defaults_{given.stage}", name, result, given.out)
        print(name, result, flush=True)


if __name__ == "__main__":
    main()

"""Train PPO's defaults on many tasks, and the presets of those tasks for as many steps.

    python -m experiments.benchmarks.defaults untuned
    python -m experiments.benchmarks.defaults presets

The defaults were chosen with the seeds from 500 upwards. These runs have the seeds from 0.
"""

import argparse
import os
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks.hardware import RESULTS, record
from experiments.benchmarks.scores import RUNS, by_setting, random_play, train, written_settings


class Task(NamedTuple):
    steps: int
    env: str | None = None  # without it, the task is that of the preset of its name
    seeds: int = 4
    was_searched: bool = False  # other seeds of it had a part in choosing the defaults


# Each is long enough for a preset with large batches to get going.
TASKS = {
    "inventory": Task(500_000, "envs/inventory.py:Inventory", seeds=8, was_searched=True),
    "heating": Task(500_000, "envs/heating.py:Heating", was_searched=True),
    "dosing": Task(500_000, "envs/dosing.py:Dosing", was_searched=True),
    "pricing": Task(500_000, "envs/pricing.py:Pricing", was_searched=True),
    "mountaincar": Task(500_000, was_searched=True),
    "mountaincar_continuous": Task(5_000_000, was_searched=True),
    "walker2d": Task(3_000_000, was_searched=True),
    "ant": Task(2_000_000, was_searched=True),
    "hopper": Task(2_000_000),
    "halfcheetah": Task(2_000_000),
    "inverted_pendulum": Task(500_000),
    "cartpole": Task(32_768),
    "space_invaders": Task(1_000_000),
    "smax_3m": Task(250_000),
}


def _budget(task: Task) -> list[str]:
    return [f"--total-steps={task.steps}", f"--seeds={task.seeds}"]


def untuned(name: str, runs: Path) -> dict[str, Any]:
    task = TASKS[name]
    flags = _budget(task)
    env = task.env
    if env is None:
        preset = written_settings(name)
        env = preset["env"]
        for option, value in preset.get("env_options", {}).items():
            flags.append(f"--env-options.{option}={value}")
    run = train(f"untuned_{name}", env, flags, runs)
    return {"steps": task.steps, "eval_returns": by_setting(run, "eval_return", digits=6)["all"]}


def preset(name: str, runs: Path) -> dict[str, Any]:
    run = train(name, name, _budget(TASKS[name]), runs)
    return {
        "steps": TASKS[name].steps,
        "eval_returns": by_setting(run, "eval_return")["all"],
        "random_play": random_play(name, None),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["untuned", "presets"])
    parser.add_argument("--only", nargs="+", choices=[*TASKS], default=[*TASKS])
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--runs", type=Path, default=RUNS)
    given = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # this process shares the GPU
    for name in given.only:
        if given.side == "untuned":
            result = untuned(name, given.runs)
        elif TASKS[name].env is None:
            result = preset(name, given.runs)
        else:
            continue
        record(f"defaults_{given.side}", name, result, given.out)
        print(name, result, flush=True)


if __name__ == "__main__":
    main()

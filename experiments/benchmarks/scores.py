"""Train the presets and experiment files, and record their returns.

    python -m experiments.benchmarks.scores

The runs stay in `runs/scores/`. After a stop, the same command goes on where it was.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import purejaxppo as pj
from experiments.benchmarks.hardware import RESULTS, ROOT, record
from purejaxppo.analysis.curves import member_curves
from purejaxppo.analysis.tables import RunTables, read_tables
from purejaxppo.environments.params import with_parts
from purejaxppo.experiment.plan import plan
from purejaxppo.experiment.presets import PRESETS
from purejaxppo.runs.directory import RunDirectory


class Goal(NamedTuple):
    seeds: int  # Tuning uses those from 500 upwards.
    published: str
    cpu_steps: int | None = None  # where a CPU would take too long over the whole run
    needs_a_gpu: bool = False
    metric: str | None = None  # what the suite's users report, where that isn't the return
    first_seed: int = 0


GOALS = {
    "cartpole": Goal(8, "500, Zoo"),
    "acrobot": Goal(8, "−66.6, ARLBench", first_seed=8),
    "pendulum": Goal(8, "−172, Zoo"),
    "mountaincar": Goal(8, "−110.4, Zoo", first_seed=4),
    "mountaincar_continuous": Goal(16, "98.7, ARLBench", first_seed=16),
    "asterix": Goal(4, "17.0, DiscoGen"),
    "breakout": Goal(16, "69.9, DiscoGen"),
    "freeway": Goal(4, "61.8, DiscoGen"),
    "space_invaders": Goal(4, "180.9, DiscoGen"),
    "simple_spread": Goal(4, "−27.7, DiscoGen"),
    "atari": Goal(1, "21.0 at 10M, Zoo", cpu_steps=524_288),
    "inverted_pendulum": Goal(4, "–"),
    "hopper": Goal(3, "2504, DiscoGen", first_seed=3),
    "halfcheetah": Goal(3, "5049, DiscoGen", first_seed=3),  # its tuning saw 0 to 2
    "ant": Goal(3, "7091, DiscoGen", first_seed=3),
    "walker2d": Goal(3, "–"),
    "cartpole_swingup": Goal(3, "–"),
    "humanoid": Goal(4, "6309, DiscoGen", needs_a_gpu=True),
}
# Those without a published score stand beside random play.
SUITE_GOALS = {
    # Its tuning saw seed 0 too.
    "craftax_1m": Goal(2, "2.3, PPO-RNN", metric="info/score", first_seed=1),
    "craftax_1b": Goal(4, "18.3, PPO-GTrXL", needs_a_gpu=True, metric="info/score"),
    "overcooked": Goal(4, "–", metric="info/sparse_reward/sum"),
    "smax_3m": Goal(2, "–", metric="info/won"),
    "connect_four": Goal(4, "–", metric="info/win"),
    "snake": Goal(2, "–"),
    "xland": Goal(2, "–"),
    "dm_control": Goal(4, "–", needs_a_gpu=True),
    "go1_joystick": Goal(4, "–", needs_a_gpu=True),
}
BASELINE_GOALS = {
    "cartpole_pqn": Goal(8, "–"),
    "acrobot_pqn": Goal(8, "–"),
    "asterix_pqn": Goal(2, "–"),
    "breakout_pqn": Goal(2, "–"),
    "freeway_pqn": Goal(2, "–"),
    "space_invaders_pqn": Goal(2, "–"),
    "pendulum_sac": Goal(8, "−157, Zoo"),
    "hopper_sac": Goal(3, "–", first_seed=2),
}
ALL_GOALS = GOALS | SUITE_GOALS | BASELINE_GOALS
FILES = {path.stem: path for path in sorted(ROOT.glob("experiments/examples/*.toml"))}
# Columns of the summary that are reported beside the return.
OTHER_METRICS = {"road_with_a_cost_limit": ["eval_info/cost/sum"]}
SWINGUPS = ("swingup_ppo", "swingup_reppo")  # they have a table of their own
_CURVE_POINTS = 32
RUNS = ROOT / "runs/scores"


def written_settings(name: str) -> dict[str, Any]:
    return tomllib.loads((FILES | PRESETS)[name].read_text())


def train(name: str, source: str, flags: Sequence[str], runs: Path) -> RunTables:
    """In a process of its own. Other settings get another folder."""
    settings = written_settings(name) if name in FILES | PRESETS else {}
    digest = hashlib.sha256(repr([settings, Path(source).name, *flags]).encode())
    folder = runs / f"{name}-{digest.hexdigest()[:8]}"
    line = [sys.executable, "-m", "purejaxppo", "train", source, *flags, "--resume", "--out"]
    subprocess.run([*line, str(folder)], check=True, stdout=subprocess.DEVNULL)
    return read_tables(RunDirectory(folder), name)


def score(name: str, runs: Path) -> dict[str, Any]:
    source, flags = str(FILES.get(name, name)), []
    if goal := ALL_GOALS.get(name):
        flags = [f"--seeds={goal.seeds}", f"--seed={goal.first_seed}"]
        if goal.cpu_steps and jax.default_backend() == "cpu":
            flags.append(f"--total-steps={goal.cpu_steps}")
    before = os.times()
    run = train(name, source, flags, runs)
    after = os.times()
    result: dict[str, Any] = {
        "settings": written_settings(name),
        "steps": int(run.summary.steps[0]),
        "eval_returns": by_setting(run, "eval_return"),
        "diverged": int(run.summary.diverged.sum()),
    }
    if name in SWINGUPS:  # processor time, which other work on the machine hardly changes
        seconds = after.children_user + after.children_system
        result["cpu_seconds"] = round(seconds - before.children_user - before.children_system)
        return result
    if name in OTHER_METRICS:
        result["other_metrics"] = {x: by_setting(run, x) for x in OTHER_METRICS[name]}
    if goal and goal.metric:
        result["scores"] = by_setting(run, f"eval_{goal.metric}")["all"]
    if goal is None or (name in SUITE_GOALS and goal.published == "–"):
        result["random_play"] = random_play(source, goal.metric if goal else None)
    return result | (_curves(run) if goal else {})


def by_setting(run: RunTables, column: str, digits: int = 3) -> dict[str, list[float]]:
    """Each seed's value, for each point of the sweep."""
    values: dict[str, list[float]] = {}
    for row in run.summary.to_dict("records"):
        label = ", ".join(f"{key}={row[key]}" for key in run.swept) or "all"
        values.setdefault(label, []).append(round(row[column], digits))
    return values


def _curves(run: RunTables) -> dict[str, Any]:
    """Each seed's training return, summed over agents."""
    curves, agents = (
        member_curves(run, ["episode_return"], _CURVE_POINTS),
        run.agents,
    )
    totals = [
        sum(x * agents.get(policy, [1])[0] for (_, policy), x in each.values.items())
        for each in curves
    ]
    rounded = np.round(totals, 1).astype(object)
    return {
        "curve_steps": curves[0].steps.astype(int).tolist(),
        "curves": np.where(np.isnan(totals), None, rounded).tolist(),  # type: ignore[call-overload]
    }


def random_play(source: str, metric: str | None) -> float:
    experiment, key = plan(source, {}), jax.random.key(0)
    first = experiment.members[0]
    config = first.config.replace(extensions=(), schedule={})
    untrained = pj.Trainer(pj.make(first.env, **first.env_options), config)
    changes = {**first.env_params, **experiment.options.eval_env_params}
    state = untrained.init(key, env_params=with_parts(untrained.env.default_params, changes))
    returns = untrained.evaluate(state, key, episodes=512, greedy=False, metric=metric)
    return round(float(returns.mean()), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name, goal in ALL_GOALS.items() if not goal.needs_a_gpu] + [*FILES]
    parser.add_argument("--only", nargs="+", choices=[*ALL_GOALS, *FILES], default=usual)
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--runs", type=Path, default=RUNS)
    given = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # this process shares the GPU
    for name in given.only:
        result = score(name, given.runs)
        record("scores", name, result, given.out)
        print(name, result["eval_returns"], flush=True)


if __name__ == "__main__":
    main()

"""Invented runs whose scores are known, and a folder that holds many studies."""

import numpy as np
import pandas as pd

from experiments.benchmarks.invented_run import invent_run
from purejaxppo.runs.directory import RunDirectory

TASKS = ["Acrobot-v1", "CartPole-v1", "Pendulum-v1"]
ITERATIONS = 12
STEPS = 1024 * ITERATIONS


def scored(folder, scores, iterations=ITERATIONS, **settings):
    """A score of NaN is a member that diverged. The curves rise to the scores."""

    def edit(metrics, outcomes, manifest):
        outcomes.update(eval_return=np.array(scores, float), diverged=np.isnan(scores))
        metrics["episode_return"][:] = np.outer(scores, np.linspace(0.1, 1, iterations) ** 0.5)

    return invent_run(folder, iterations, edit, **{"seeds": len(scores)} | settings)


def noisy(means, seeds, seed=0, spread=10):
    return np.random.default_rng(seed).normal(np.repeat(means, seeds), spread)


def study(folder):
    """Two objectives on three tasks, with the default lr and clip."""
    sweep = {"env": TASKS, "objective": ["clip", "dpo"]}
    return scored(folder, noisy([80, 85, 200, 205, 50, 50], 5), seeds=5, sweep=sweep)


def sweep(folder):
    """One of its points has the very settings of the study's first objective, and more seeds."""
    grid = {"lr": [2.5e-4, 1e-3], "clip": [0.1, 0.2, 0.3]}
    return scored(folder, noisy([20, 40, 60, 120, 140, 260], 6, 1), seeds=6, sweep=grid)


def stopped(folder, **settings):
    def edit(metrics, outcomes, manifest):
        del outcomes["eval_return"]
        metrics["episode_return"] += 400

    return invent_run(folder, ITERATIONS // 2, edit, seeds=3, total_steps=STEPS, **settings)


def population(folder, members=8, every=2):
    """In each round, two members copy others."""

    def edit(metrics, outcomes, manifest):
        rng, parents = np.random.default_rng(0), np.arange(members)[:, None].repeat(ITERATIONS, 1)
        rates = np.geomspace(1e-4, 1e-2, members)[:, None].repeat(ITERATIONS, 1)
        for start in range(every, ITERATIONS, every):
            good, poor = rng.permutation(members)[:4].reshape(2, 2)
            parents[poor, start], rates[poor, start:] = good, 1.5 * rates[good, start:]
        metrics |= {"pbt_parent": parents, "pbt_lr": rates}
        outcomes["eval_return"] = noisy([300], members, 2)

    rates = {"lr": np.geomspace(1e-4, 1e-2, members).tolist()}
    return invent_run(folder, ITERATIONS, edit, seeds=1, sweep=rates, pbt_every=every)


def algorithms(folder, names=("ppo", "pqn"), means=(100, 150), **settings):
    """One sweep, in which every algorithm but PPO has settings and metrics of its own."""
    envs = settings.pop("envs", ["CartPole-v1"])
    stand_ins = {"env": envs, "value_coef": [*range(len(names))]}
    scored(folder, noisy([*means] * len(envs), 4, 3), seeds=4, sweep=stand_ins, **settings)
    directory = RunDirectory(folder)
    experiment, members = directory.manifest["experiment"], directory.manifest["members"]
    members["algorithm"] = [names[int(x)] for x in members.pop("value_coef")]
    experiment["sweep"] = {"env": envs, "algorithm": [*names]}
    experiment["algorithms"] = {"pqn": {"lr": 5e-4, "epsilon": 0.1}, "mine_py": {"lr": 7e-4}}
    experiment["value_coef"] = 0.5
    directory.save_manifest()
    directory.summary["members"] = [
        {name: x for name, x in own.items() if name != "value_coef"}
        for own in directory.summary["members"]
    ]
    directory.save_summary()
    for path in directory.metric_files.paths():
        table = pd.read_parquet(path).drop(columns="value_coef")
        table["algorithm"] = np.array(members["algorithm"])[table.member]
        is_ppo = table.algorithm == "ppo"
        table["q"] = table.episode_return.mask(is_ppo)
        table.loc[~is_ppo, ["approx_kl", "clip_fraction", "kl_coef", "entropy"]] = np.nan
        table.to_parquet(path)
    return folder


def outside_scores():
    """Curves of one library, which go on for twice as long, and final scores of another."""
    steps = np.arange(1, 9) * STEPS // 4
    curves = [
        ("SB3", task, seed, step, level * step / STEPS + 3 * seed)
        for task, level in zip(TASKS, (70, 180, 40), strict=True)
        for seed in range(3)
        for step in steps
    ]
    finals = [
        ("CleanRL", task, seed, None, level + 2.5 * seed)
        for task, level in zip([*TASKS, "Cartpole-v0"], (75, 190, 45, 1), strict=True)
        for seed in (1, 2, 3)
    ]
    return pd.DataFrame(curves + finals, columns=["method", "task", "seed", "step", "score"])


def mixed(folder):
    for make in study, sweep, stopped, population:
        make(folder / make.__name__)
    algorithms(folder / "algorithms")
    return folder

"""The page's parts on what is learned."""

from statistics import fmean
from typing import Any

import numpy as np

from experiments.benchmarks.defaults import GRID
from experiments.benchmarks.scores import BASELINE_GOALS, FILES, GOALS, SUITE_GOALS, SWINGUPS
from experiments.manual.results import (
    current_scores,
    number,
    on_cpu,
    table,
    trained_on,
    with_interval,
)
from purejaxppo.analysis.statistics import STUDENT
from purejaxppo.analysis.stratified import aggregate

# Of Brax's PPO and of REPPO, from the results of Voelcker et al. 2025.
_PUBLISHED_SWINGUPS = {"AcrobotSwingup": (71, 402), "CartpoleSwingupSparse": (238, 711)}


def presets() -> str:
    scores = current_scores()
    rows: list[list[Any]] = []
    for name, goal in GOALS.items():
        if name not in scores:
            rows.append([f"`{name}`", "", "", "unmeasured", "", goal.published])
            continue
        run, returns = scores[name], scores[name]["eval_returns"]["all"]
        found = [len(returns), f"**{with_interval(returns)}**", number(round(min(returns), 1))]
        rows.append([f"`{name}`", _millions(run["steps"]), *found, goal.published])
    heads = "Preset | Steps | Seeds | Mean | Worst seed | Best published"
    return f"{trained_on(scores.values())}\n\n{table(heads, rows)}"


def suites() -> str:
    scores = current_scores()
    rows: list[list[Any]] = []
    for name, goal in SUITE_GOALS.items():
        found = ["", "unmeasured", ""]
        if run := scores.get(name):
            by_seed = run["scores"] if goal.metric else run["eval_returns"]["all"]
            each = ", ".join(number(round(x, 2)) for x in by_seed)
            chance = number(round(run["random_play"], 2)) if "random_play" in run else ""
            found = [_millions(run["steps"]), f"**{each}**", chance]
        score = f"`{goal.metric}`" if goal.metric else "return"
        rows.append([f"`{name}`", score, *found, goal.published])
    return table("Preset | Score | Steps | Each seed | Random play | Published", rows)


def baselines() -> str:
    scores, rows = current_scores(), []
    for name in (name for name in BASELINE_GOALS if name in scores):
        run, ppo = scores[name], scores[name.rpartition("_")[0]]
        returns, curve = (
            run["eval_returns"]["all"],
            np.nanmean(np.array(ppo["curves"], float), axis=0),
        )
        theirs = (
            f"{number(round(fmean(ppo['eval_returns']['all']), 1))} at {_millions(ppo['steps'])}"
        )
        early = number(round(np.interp(run["steps"], ppo["curve_steps"], curve), 1))
        is_longer = ppo["steps"] > 1.5 * run["steps"]
        own = [_millions(run["steps"]), len(returns), f"**{number(round(fmean(returns), 1))}**"]
        rows.append([f"`{name}`", *own, number(round(min(returns), 1)), theirs, early * is_longer])
    return table(
        "Preset | Steps | Seeds | Mean | Worst seed | PPO's preset | PPO at equal steps", rows
    )


def reppo() -> str:
    scores, rows = current_scores(), []
    for task, published in _PUBLISHED_SWINGUPS.items():
        row = [task]
        for name in SWINGUPS:
            returns = scores[name]["eval_returns"][f"env=playground/{task}"]
            each = ", ".join(number(round(x)) for x in returns)
            row.append(f"**{number(round(fmean(returns)))}** ({each})")
        rows.append([*row, *published])
    minutes = [f"{scores[name]['cpu_seconds'] / 60:.0f}" for name in SWINGUPS]
    rows.append(["Minutes of one core, for all six runs", *minutes, "", ""])
    steps = _millions(scores[SWINGUPS[0]]["steps"])
    heads = f"Task | PPO, {steps} | REPPO, {steps} | Brax's PPO, 50M | The authors' REPPO, 50M"
    return f"{trained_on(scores[name] for name in SWINGUPS)}\n\n{table(heads, rows)}"


def defaults_search() -> str:
    entries = on_cpu("defaults_search")
    rows = [
        [
            *(each.partition("=")[2].lower() for each in point.split(", ")),
            *(number(round(fmean(x["eval_returns"][point]), 1)) for x in entries.values()),
        ]
        for point in next(iter(entries.values()))["eval_returns"]
    ]
    tasks = [f"{name}, {_millions(x['steps'])}" for name, x in entries.items()]
    return table(" | ".join([*(f"`{name}`" for name in GRID), *tasks]), rows)


def defaults_trial() -> str:
    entries, sides = on_cpu("defaults_trial"), ("defaults", "candidate", "preset")

    def normalised(x: dict[str, Any], side: str) -> np.ndarray:
        return (np.array(x[side]) - x["random_play"]) / (fmean(x["preset"]) - x["random_play"])

    def overall(side: str) -> str:
        found = aggregate("iqm", [normalised(x, side) for x in entries.values()], STUDENT)
        return "**{:.2f} ({:.2f} to {:.2f})**".format(*found)

    rows = [
        [
            name, _millions(x["steps"]), *(with_interval(x[side]) for side in sides),
            f"{normalised(x, 'defaults').mean():.0%}",
        ]
        for name, x in entries.items()
    ]  # fmt: skip
    rows.append(["interquartile mean", "", *map(overall, sides), ""])
    heads = "Task | Steps | Defaults | Candidate | Preset | Defaults ÷ preset"
    return f"{trained_on(entries.values())}\n\n{table(heads, rows)}"


def examples() -> str:
    rows = [
        [
            f"`{name}`" + f", {label}" * (label != "all"), _millions(run["steps"]), len(returns),
            *(number(round(x, 2)) for x in (fmean(returns), min(returns), run["random_play"])),
            _other_metrics(run, label),
        ]
        for name, run in sorted(current_scores().items())
        if name in FILES and name not in SWINGUPS
        for label, returns in run["eval_returns"].items()
    ]  # fmt: skip
    return table("Experiment | Steps | Seeds | Mean | Worst seed | Random play | Also", rows)


def pbt() -> str:
    entries = on_cpu("pbt")
    rows = [
        [
            name, _millions(x["steps"]), with_interval(x["random"]), with_interval(x["pbt"]),
            with_interval(np.subtract(x["pbt"], x["random"]).tolist()),
        ]
        for name, x in entries.items()
    ]  # fmt: skip
    heads = "Environment, starting range | Steps | Random search | PBT | PBT's gain"
    return f"{trained_on(entries.values())}\n\n{table(heads, rows)}"


def _other_metrics(run: dict[str, Any], label: str) -> str:
    """The mean over seeds, and the range."""
    return ", ".join(
        "`{}` {} ({} to {})".format(
            name, *(number(round(f(x[label]), 2)) for f in (fmean, min, max))
        )
        for name, x in run.get("other_metrics", {}).items()
    )


def _millions(steps: int) -> str:
    return f"{steps / 1e6:.2g}M"

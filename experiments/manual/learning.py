"""The page's parts on what is learned."""

from statistics import fmean
from typing import Any

import numpy as np

from experiments.benchmarks.defaults import TASKS
from experiments.benchmarks.dm_control import FLAGS, PUBLISHED
from experiments.benchmarks.scores import BASELINE_GOALS, FILES, GOALS, SUITE_GOALS, SWINGUPS
from experiments.manual.results import (
    current_scores,
    number,
    on_cpu,
    table,
    trained_on,
    with_interval,
)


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
        worst = number(round(min(returns), 1))
        rows.append([f"`{name}`", *own, worst, theirs, early if is_longer else ""])
    return table(
        "Preset | Steps | Seeds | Mean | Worst seed | PPO's preset | PPO at equal steps", rows
    )


def reppo() -> str:
    scores, rows = current_scores(), []
    for task in ("AcrobotSwingup", "CartpoleSwingupSparse"):
        row = [task]
        for name in SWINGUPS:
            returns = scores[name]["eval_returns"][f"env=playground/{task}"]
            row.append(_mean_and_seeds(returns))
        rows.append(row)
    minutes = [f"{scores[name]['cpu_seconds'] / 60:.0f}" for name in SWINGUPS]
    rows.append(["Minutes of one core, for all six runs", *minutes])
    steps = _millions(scores[SWINGUPS[0]]["steps"])
    heads = f"Task | PPO, {steps} | REPPO, {steps}"
    return f"{trained_on(scores[name] for name in SWINGUPS)}\n\n{table(heads, rows)}"


def dm_control() -> str:
    results = {name: on_cpu(f"dm_control_{name}") for name in FLAGS}
    rows: list[list[Any]] = []
    for task, published in PUBLISHED.items():
        cells = [_mean_and_seeds(by_task[task]["eval_returns"]) for by_task in results.values()]
        rows.append([task, *cells, *published])

    means = []
    heads = ["Task"]
    entries: list[dict[str, Any]] = []
    for name, by_task in results.items():
        mean = fmean(fmean(entry["eval_returns"]) for entry in by_task.values())
        means.append(f"**{mean:.0f}**")
        heads.append(f"{name.upper()}, {_millions(by_task['CheetahRun']['steps'])}")
        entries += by_task.values()
    published_means = [f"{fmean(scores):.0f}" for scores in zip(*PUBLISHED.values(), strict=True)]
    rows.append(["Mean", *means, *published_means])
    heads += ["Brax's PPO, 50M", "The authors' REPPO, 50M"]

    flags = "\n".join(f"- {name.upper()}: `{' '.join(given)}`" for name, given in FLAGS.items())
    return f"{flags}\n\n{trained_on(entries)}\n\n{table(' | '.join(heads), rows)}"


def _mean_and_seeds(returns: list[float]) -> str:
    each = ", ".join(number(round(x)) for x in returns)
    return f"**{number(round(fmean(returns)))}** ({each})"


def defaults() -> str:
    untuned, tuned = on_cpu("defaults_untuned"), on_cpu("defaults_presets")
    rows = []
    for name, task in TASKS.items():
        if name not in untuned:
            continue
        returns = untuned[name]["eval_returns"]
        decimals = 1 if abs(fmean(returns)) >= 1 else 5
        row = [
            f"`{name}`" + (" †" if task.was_searched else ""),
            _millions(task.steps),
            len(returns),
            f"**{with_interval(returns, decimals)}**",
            number(round(min(returns), decimals)),
        ]
        if name in tuned:
            chance = tuned[name]["random_play"]
            share = (fmean(returns) - chance) / (fmean(tuned[name]["eval_returns"]) - chance)
            row += [with_interval(tuned[name]["eval_returns"]), f"{share:.0%}"]
        else:
            row += ["", ""]
        rows.append(row)
    heads = "Task | Steps | Seeds | Defaults | Worst seed | Preset | Share of the preset"
    return f"{trained_on(untuned.values())}\n\n{table(heads, rows)}"


def examples() -> str:
    rows = []
    for name, run in sorted(current_scores().items()):
        if name not in FILES or name in SWINGUPS:
            continue
        for label, returns in run["eval_returns"].items():
            title = f"`{name}`" if label == "all" else f"`{name}`, {label}"
            scores = [
                number(round(x, 2)) for x in (fmean(returns), min(returns), run["random_play"])
            ]
            rows.append(
                [title, _millions(run["steps"]), len(returns), *scores, _other_metrics(run, label)]
            )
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

"""The tables with a row for each step: learning curves, and a population's schedule.

A group is the seeds of one method, such as one algorithm or one value of `lr`. A series is the pair
of a metric's name and a policy's name. A population is the members of population-based training,
and its schedule is the hyperparameters that they had over time.
"""

from collections.abc import Iterator, Sequence

import pandas as pd

from purejaxppo.analysis.comparison import EnvComparison
from purejaxppo.analysis.curves import MOST_POINTS, Curves
from purejaxppo.analysis.formats import Sheet
from purejaxppo.analysis.groups import Band, Group
from purejaxppo.analysis.methods import Environments, all_runs, name_of_all
from purejaxppo.analysis.ranking import best_member, leaders
from purejaxppo.analysis.schedules import schedules
from purejaxppo.analysis.sheets.rankings import Ranked, environments_of, notes_of
from purejaxppo.analysis.statistics import interval_columns
from purejaxppo.analysis.tables import Series
from purejaxppo.analysis.titles import INTERVAL_TITLES, STATISTIC_TITLES, title_of
from purejaxppo.analysis.wording import unique
from purejaxppo.config import UsageError, unknown_name


def curves(rankings: Sequence[Ranked], statistic: str, metric: str) -> Sheet:
    """A row for each environment, method, policy and point of a learning curve.

    Args:
        rankings: What `rank_all` returns.
        statistic: How seeds are combined: "mean" or "iqm".
        metric: The metric, or one policy's column.
    """
    environments = environments_of(rankings)
    parts = []
    for env_ranking in rankings:
        member_curves, series = curves_of(env_ranking.comparison, metric, MOST_POINTS)
        for label, group in env_ranking.labelled().items():
            for policy, band in bands(group, member_curves, series, statistic):
                columns = {
                    "environment": env_ranking.comparison.env,
                    "group": label,
                    "policy": policy,
                    "step": band.steps,
                    "seconds": band.seconds,
                }
                columns.update(zip(interval_columns(statistic), band.estimate, strict=True))
                parts.append(pd.DataFrame(columns))
    if not parts:
        raise nothing_to_draw(environments, metric)
    table = pd.concat(parts).dropna(subset=statistic).reset_index(drop=True)

    title = title_of(metric, all_runs(environments))
    caption = (
        f"{title} in {name_of_all(environments)}: the {STATISTIC_TITLES[statistic].lower()} over "
        f"seeds, with its {INTERVAL_TITLES[environments[0].intervals]}."
    )
    if any(comparison.members.diverged.any() for comparison in environments):
        caption += " A curve leaves out the seeds that diverged."
    return Sheet(table, caption, notes=notes_of(rankings))


def curves_of(
    comparison: EnvComparison, name: str, points: int
) -> tuple[list[Curves], list[Series]]:
    """Each member's curves of one metric, and the series in them. A total over policies is last.

    Args:
        comparison: The environment's members.
        name: The metric, or one policy's column.
        points: The most points that a curve may have.
    """
    metric = name
    only_policy = ""
    for run in comparison.runs:
        if name in run.metrics:
            metric, only_policy = run.series_of(name)
            break

    member_curves = comparison.curves([metric], points)
    policies = []
    for member in member_curves:
        policies += [policy for _, policy in member.values]
    if only_policy:
        policies = [policy for policy in policies if policy == only_policy]
    policies = sorted(unique(policies), key=lambda policy: policy == "")
    return member_curves, [(metric, policy) for policy in policies]


def bands(
    group: Group, member_curves: list[Curves], series: list[Series], statistic: str
) -> Iterator[tuple[str, Band]]:
    """Each policy of a `group`, with its curve of `statistic` over seeds.

    `member_curves` and `series` are what `curves_of` returns.
    """
    for metric, policy in series:
        band = group.band(member_curves, (metric, policy), statistic)
        if band is not None:
            yield policy, band


def nothing_to_draw(environments: Environments, metric: str) -> UsageError:
    """The error that says why the `environments` have no curve of `metric`."""
    runs = all_runs(environments)
    known = []
    for comparison in environments:
        known += comparison.metrics()
    if all(run.metrics.empty for run in runs):
        return UsageError("There are no metrics yet. Wait for the first iteration, or resume.")
    if metric in known or any(metric in run.metrics for run in runs):
        return UsageError(f"{metric} has no value yet. Train for longer.")
    if str(metric).startswith("eval_") and not any(run.option("eval_every") for run in runs):
        return UsageError(f"There is no curve of {metric}: train with eval_every to get one.")
    return unknown_name("metric", metric, known)


def schedule(environments: Environments) -> Sheet:
    """For each population in the `environments`, its best member's settings at each step."""
    parts = []
    for comparison in environments:
        for places in leaders(comparison).values():
            run = places[0].group.run
            if not run.is_pbt or len(run.metrics) == 0:
                continue
            position, _ = best_member(places)
            member = comparison.members.member[position]
            tuned = schedules(run, member, points=len(run.metrics))
            columns = {"run": run.name, "step": tuned.steps, "member": tuned.lineage}
            for name in tuned.values:
                columns[name] = tuned.inherited(name)
            parts.append(pd.DataFrame(columns))
    if not parts:
        raise UsageError("Only a run that has trained with pbt_every has a schedule.")
    caption = "The values that each population's best member and its ancestors trained with."
    return Sheet(pd.concat(parts, ignore_index=True), caption)

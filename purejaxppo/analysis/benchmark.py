"""Methods compared over several tasks, by their normalised scores."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import combinations

import numpy as np
import pandas as pd

from purejaxppo.analysis import aggregates
from purejaxppo.analysis.baselines import Baselines
from purejaxppo.analysis.comparison import (
    FOLDER,
    NOTHING,
    RUN,
    EnvComparison,
    as_text,
    describe,
    describe_scores,
    listed,
)
from purejaxppo.analysis.ranking import FEW_SEEDS
from purejaxppo.analysis.statistics import Estimate, estimate
from purejaxppo.config import UsageError

MOST_DRAWN = 8  # as many as there are colours to tell apart
_THRESHOLDS = 101


def defines_task(setting: str) -> bool:
    return setting.startswith(("env_options", "env_params", "eval_env", "eval_max_steps"))


class Benchmark:
    """A *task* is an environment with its options and parameters, and a *method* is a choice of
    the settings in `by`. `scores` has a row for each task, method and seed."""

    def __init__(
        self, environments: Sequence[EnvComparison], by: Sequence[str] | None = None,
        baselines: Baselines | None = None,
    ) -> None:  # fmt: skip
        self.by = [name for name in by or method_choices(environments)[0] if name != NOTHING]
        self.notes: list[str] = []
        texts = {name: _texts(environments, name) for name in self.by}
        parts = [
            _members(each, {name: own[i] for name, own in texts.items()})
            for i, each in enumerate(environments)
        ]
        members = self._complete(pd.concat(parts, ignore_index=True))
        members = pd.concat(
            self._normalised(own, baselines) for _, own in members.groupby("task", sort=False)
        )
        units = members.groupby(["task", "method", "population", "seed"], sort=False)
        columns = {"score": "mean", "normalised": "mean", "diverged": "any"}
        self.scores = units.agg(columns).reset_index().drop(columns="population")
        self.tasks: list[str] = self.scores.task.unique().tolist()
        self._references = members.groupby("task")[["low", "high"]].first()
        self._by_method = {
            method: [np.sort(x.normalised) for _, x in own.groupby("task")]
            for method, own in self.scores.groupby("method", sort=False)
        }
        self.methods = sorted(
            self._by_method, key=lambda x: -aggregates.interquartile_mean(self._by_method[x])
        )
        self.notes[:0] = self._explain(environments, members, baselines)

    @cached_property
    def aggregates(self) -> pd.DataFrame:
        rows = []
        for method in self.methods:
            found = aggregates.stratified(_all_aggregates, self._by_method[method])
            rows.append({"method": method})
            for name, *own in zip(aggregates.AGGREGATES, *found, strict=True):
                rows[-1] |= _columns(name, Estimate(*own))
        return pd.DataFrame(rows)

    @cached_property
    def profiles(self) -> pd.DataFrame:
        scores = self.scores.normalised
        thresholds = np.linspace(min(scores.min(), 0), max(scores.max(), 1), _THRESHOLDS)
        profile = partial(aggregates.profile, thresholds=thresholds)
        parts = (
            {"method": method, "threshold": thresholds}
            | _columns("share", aggregates.stratified(profile, self._by_method[method]))
            for method in self.methods[:MOST_DRAWN]
        )
        return pd.concat(map(pd.DataFrame, parts), ignore_index=True)

    @cached_property
    def improvement(self) -> pd.DataFrame:
        rows = []
        for first, second in combinations(self.methods[:MOST_DRAWN], 2):
            both = self._by_method[first] + self._by_method[second]
            rows.append([first, second, *aggregates.stratified(aggregates.improvement, both)])
        names = ["method", "other", "probability", "probability_low", "probability_high"]
        return pd.DataFrame(rows, columns=names).astype(dict.fromkeys(names[2:], float))

    @cached_property
    def by_task(self) -> pd.DataFrame:
        rows, parts = [], self.scores.groupby(["task", "method"])
        for task, method in ((t, m) for t in self.tasks for m in self.methods):
            own = parts.get_group((task, method))
            found = estimate(own[["score", "normalised"]].to_numpy(), "mean")
            score, normalised = (Estimate(*x) for x in np.transpose(found))
            low, high = self._references.loc[task]
            rows.append(
                {"task": task, "method": method, "seeds": len(own)}
                | _columns("score", score) | _columns("normalised", normalised)
                | {"score_of_0": low, "score_of_1": high}
            )  # fmt: skip
        return pd.DataFrame(rows)

    def _complete(self, members: pd.DataFrame) -> pd.DataFrame:
        """The most methods and tasks such that each method has a score on each task."""
        scored = members[members.score.notna() | members.diverged]
        scored = scored[scored.task.isin(scored.task[~scored.diverged])]
        played = {method: frozenset(own) for method, own in scored.groupby("method").task}

        def having(tasks: frozenset[str]) -> list[str]:
            return [method for method, own in played.items() if own >= tasks]

        def worth(tasks: frozenset[str]) -> tuple[bool, int, list[str]]:
            return len(having(tasks)) > 1, len(having(tasks)) * len(tasks), sorted(tasks)

        sets = {*played.values()}
        choices = [x for x in sets | {a & b for a, b in combinations(sets, 2)} if len(x) > 1]
        if not choices:
            what = f"choice of {' and '.join(self.by)}" if self.by else "method"
            raise UsageError(
                f"No {what} has scores on two tasks. Train the same methods in another "
                "environment, or tell them apart by another setting, by run or by folder."
            )
        tasks = max(choices, key=worth)
        kept = scored[scored.task.isin(tasks) & scored.method.isin(having(tasks))]
        for kind, lack in ("task", "by every method"), ("method", "on every task"):
            if left := [x for x in members[kind].unique() if x not in {*kept[kind]}]:
                self.notes.append(
                    f"Left out, for want of a score {lack}: {listed([f'“{x}”' for x in left])}."
                )
        return kept

    def _normalised(self, members: pd.DataFrame, baselines: Baselines | None) -> pd.DataFrame:
        task, env, sign = members[["task", "env", "sign"]].iloc[0]
        scores = members.score.mask(members.diverged)
        low, high = (scores.min(), scores.max())[::sign]
        # Leaving a diverged seed out would flatter its method.
        scores = scores.fillna(low)
        if baselines is not None:
            if task not in baselines and env not in baselines:
                raise UsageError(f"The baselines lack {task}. Add its low and high scores.")
            low, high = baselines[task if task in baselines else env]
            scores = scores.mask(members.diverged & (sign * scores > sign * low), low)
        if low == high:
            self.notes.append(f"All scores on {task} are equal, and count as 0.5.")
        normalised = (scores - low) / (high - low) if low != high else 0.5 * ~members.diverged
        return members.assign(score=scores, normalised=normalised, low=low, high=high)

    def _explain(
        self,
        environments: Sequence[EnvComparison],
        members: pd.DataFrame,
        baselines: Baselines | None,
    ) -> list[str]:
        used = [each for each in environments if each.env in {*members.env}]
        notes = describe_scores(used)
        notes.append(
            "On each task, 0 and 1 are the worst and the best score of these members."
            if baselines is None
            else "On each task, 0 and 1 are the baselines' low and high scores."
        )
        if pooled := _pooled(used, members):
            notes.append(f"Within a method, members that differ in {listed(pooled)} are pooled.")
        if diverged := int(members.diverged.sum()):
            who = (
                f"{diverged} diverged members count" if diverged > 1 else "A diverged member counts"
            )
            notes.append(f"{who} as the task's worst score, and at most as 0.")
        if (members.population != "").any():
            notes.append("A population counts as one seed, by its mean.")
        fewest = self.scores.groupby(["task", "method"]).size().min()
        if fewest == 1:
            notes.append("A method with one seed on some task gets no interval.")
        elif fewest < FEW_SEEDS:
            notes.append(f"With fewer than {FEW_SEEDS} seeds, intervals are too narrow.")
        return notes


def method_choices(environments: Sequence[EnvComparison]) -> list[list[str]]:
    """The ways to tell methods apart, the likeliest first.

    A name qualifies by two values that both occur in two environments. That leaves out a
    setting that was merely tuned for each.
    """

    def qualifies(name: str) -> bool:
        varied = [own for own in _texts(environments, name) if own.nunique() > 1]
        counts = Counter(value for own in varied for value in own.unique())
        return sum(count >= min(len(environments), 2) for count in counts.values()) > 1

    names = {name for each in environments for name in each.settings if not defines_task(name)}
    shared = sorted(filter(qualifies, names))
    singles = [*(shared if len(shared) > 1 else []), *filter(qualifies, (FOLDER, RUN))]
    return [shared] * bool(shared) + [[name] for name in singles] or [[NOTHING]]


def _texts(environments: Sequence[EnvComparison], name: str) -> list[pd.Series]:
    """Each member's value, by environment."""
    texts = [each.values(name).map(as_text) for each in environments]
    homes = Counter(value for own in texts for value in own.unique())
    if name == RUN and max(homes.values()) == 1 < len(texts):  # filed as ENVIRONMENT/METHOD
        return [own.str.rpartition("/")[2] for own in texts]
    return texts


def _members(environment: EnvComparison, by: dict[str, pd.Series]) -> pd.DataFrame:
    own = [name for name in environment.settings if defines_task(name) and name not in by]
    variants = describe({name: environment.values(name).map(as_text) for name in own})
    methods = describe(by)
    members, env = environment.members, environment.env
    return members.assign(
        row=members.index,
        env=env,
        sign=environment.scoring.sign,
        task=[f"{env}, {variant}" for variant in variants] or env,
        method=methods or "all runs",
        # Its members copy each other, so they are one sample.
        population=members.run_name.where(members.is_pbt, ""),
        seed=members.seed.mask(members.is_pbt, members.groupby("run").seed.transform("min")),
    )


def _pooled(environments: Sequence[EnvComparison], members: pd.DataFrame) -> list[str]:
    found: dict[str, None] = {}
    for each in environments:
        own = members[members.env == each.env].set_index("row")
        counts = each.settings.loc[own.index].map(as_text).groupby([own.task, own.method]).nunique()
        found |= dict.fromkeys(counts.columns[(counts > 1).any()])
    return list(found)


def _all_aggregates(tasks: aggregates.Tasks) -> np.ndarray:
    return np.array([statistic(tasks) for statistic in aggregates.AGGREGATES.values()])


def _columns(name: str, found: Estimate) -> dict[str, np.ndarray]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), found, strict=True))

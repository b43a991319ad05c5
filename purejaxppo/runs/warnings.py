"""Metrics whose counts mean that something went wrong."""

import shlex
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from purejaxppo.config.eval_sets import eval_column
from purejaxppo.runs.directory import RunDirectory

# By metric: what a count above zero means.
_SIGNS = {
    "nonfinite_steps": "the environment or an extension gave NaN or infinity; the step was lost",
    "discarded": "an update wasn't finite, and was skipped; if that goes on, lower lr",
    "empty_masks": "an action mask allowed nothing, and was ignored",
}
_OF_EVERY_POLICY = ("episodes", "episode_return", "episode_length", "nonfinite_steps")
_MOST_SENTENCES = 20


class Event(NamedTuple):
    """One of `_SIGNS` in one member: the first `iteration` in which it showed, and in how many."""

    member: int
    policy: str
    metric: str
    iteration: int
    times: int

    @property
    def is_nonfinite(self) -> bool:
        return self.metric in ("nonfinite_steps", "discarded")


def _is_sign(metric: str, logged: Collection[str]) -> bool:
    """Only a policy's counts: a user's `info/discarded` or `mine/discarded` may mean anything."""
    owner, slash, name = metric.rpartition("/")
    return name in _SIGNS and all(f"{owner}{slash}{own}" in logged for own in _OF_EVERY_POLICY)


def describe_warnings(directory: RunDirectory) -> list[str]:
    """A sentence for each member and kind of warning, with the iteration, counted from 0."""
    sentences = [
        f"Member {member} (seed {directory.labels['seed'][member]}){text}."
        for member, text in sorted(_warnings(directory))
    ]
    if len(sentences) > _MOST_SENTENCES:
        sentences[_MOST_SENTENCES:] = [f"{len(sentences) - _MOST_SENTENCES} more like these."]
    return sentences


def _warnings(directory: RunDirectory) -> Iterator[tuple[int, str]]:
    is_evaluated = directory.option("eval_episodes") != 0
    for member, outcome in enumerate(directory.summary["members"]):
        for name in ("", *directory.option("eval_sets", {})) if is_evaluated else ():
            where = f", evaluation{name and f' on {name}'}"
            share = outcome.get(eval_column(name, "nonfinite_share"), 0)
            advice = _how_to_debug(directory, member) if share and not name else ""
            if 0 < share < 1:
                meaning = f"{share:.0%} of the episodes gave NaN, so it has no score"
                yield member, f"{where}: {meaning}{advice}"
            elif outcome.get(eval_column(name, "return"), 0) is None:
                yield member, f"{where}: the environment or the policy gave NaN or infinity{advice}"
    for event in logged_events(directory):
        where = f", policy {event.policy}" if event.policy else ""
        where += f", iteration {event.iteration}"
        if event.times > 1:
            where += f" and {event.times - 1} more"
        meaning = _SIGNS[event.metric]
        if event.metric == "nonfinite_steps":
            kept = directory.bad_calls.description(event.member)
            if kept is not None and kept["field"] is not None:
                meaning = (
                    f"the environment's {kept['method']} gave NaN or infinity in {kept['field']}; "
                    f"the step was lost{_how_to_debug(directory, event.member)}"
                )
        yield event.member, f"{where}: {meaning}"


def _how_to_debug(directory: RunDirectory, member: int) -> str:
    command = shlex.join(["purejaxppo", "debug", str(directory.path), "--member", str(member)])
    return f". `{command}`, or run.debug({member}) in Python, names the line"


def logged_events(directory: RunDirectory) -> Iterator[Event]:
    """For each member and each of the counts that mean trouble, if it was ever above zero."""
    logged = directory.metric_files.columns()
    names = [name for name in logged if _is_sign(name, logged)]
    table = directory.metric_files.read(["member", "step", *names])
    if table is None:
        return
    members = table["member"].to_numpy()
    iterations = np.arange(len(members)) - np.searchsorted(members, members)
    for name in names:
        policy, _, metric = name.rpartition("/")
        rows = np.flatnonzero(table[name].cast("int32").fill_null(0).to_numpy())
        found = np.unique(members[rows], return_index=True, return_counts=True)
        for member, first, count in zip(*found, strict=True):
            yield Event(int(member), policy, metric, int(iterations[rows[first]]), int(count))

"""A run's warnings, worked out from the metrics that count things going wrong."""

import shlex
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from purejaxppo.config.eval_sets import eval_column
from purejaxppo.runs.directory import RunDirectory

# The metrics that count things going wrong, and what a count above zero means.
_MEANINGS = {
    "nonfinite_steps": "the environment or an extension gave NaN or infinity; the step was lost",
    "discarded": "an update wasn't finite, and was skipped; if that goes on, lower lr",
    "empty_masks": "an action mask allowed nothing, and was ignored",
}
_METRICS_OF_EVERY_POLICY = ("episodes", "episode_return", "episode_length", "nonfinite_steps")
_MAX_SENTENCES = 20


class Problem(NamedTuple):
    """One of the metrics in `_MEANINGS` was above zero for one policy of one member."""

    member: int
    policy: str  # It is empty if the metrics carry no policy's name.
    metric: str
    iteration: int  # The first in which it happened, counted from 0.
    times: int  # The number of iterations in which it happened.

    @property
    def is_nonfinite(self) -> bool:
        """Whether the cause was a NaN or an infinity."""
        return self.metric in ("nonfinite_steps", "discarded")


def describe_warnings(directory: RunDirectory) -> list[str]:
    """A sentence for each member and kind of warning, in the order of the members."""
    warnings = list(_evaluation_warnings(directory))
    for problem in logged_problems(directory):
        warnings.append((problem.member, _describe_problem(directory, problem)))

    sentences = []
    for member, text in sorted(warnings):
        sentences.append(f"Member {member} (seed {directory.labels['seed'][member]}), {text}.")
    left_out = len(sentences) - _MAX_SENTENCES
    if left_out > 0:
        return [*sentences[:_MAX_SENTENCES], f"{left_out} more like these."]
    return sentences


def logged_problems(directory: RunDirectory) -> Iterator[Problem]:
    """Yield a `Problem` for each member and each metric in `_MEANINGS` that was ever above 0."""
    logged = directory.metric_files.columns()
    columns = [column for column in logged if _counts_problems(column, logged)]
    table = directory.metric_files.read(["member", "step", *columns])
    if table is None:
        return
    # The rows are sorted by member, so a row's iteration is how far it is from its member's first.
    member_of_row = table["member"].to_numpy()
    first_row_of_member = np.searchsorted(member_of_row, member_of_row)
    iteration_of_row = np.arange(len(member_of_row)) - first_row_of_member
    for column in columns:
        policy, _, metric = column.rpartition("/")
        counts = table[column].cast("int32").fill_null(0).to_numpy()
        bad_rows = np.flatnonzero(counts)
        members, first_indices, totals = np.unique(
            member_of_row[bad_rows], return_index=True, return_counts=True
        )
        for member, first_index, total in zip(members, first_indices, totals, strict=True):
            iteration = iteration_of_row[bad_rows[first_index]]
            yield Problem(int(member), policy, metric, int(iteration), int(total))


def _counts_problems(column: str, logged: Collection[str]) -> bool:
    """Whether a column is one of a policy's own counts of problems.

    A user's `info/discarded` or `mine/discarded` may mean anything. So the column's prefix must
    also have the metrics that every policy logs.
    """
    owner, slash, metric = column.rpartition("/")
    if metric not in _MEANINGS:
        return False
    return all(f"{owner}{slash}{name}" in logged for name in _METRICS_OF_EVERY_POLICY)


def _evaluation_warnings(directory: RunDirectory) -> Iterator[tuple[int, str]]:
    """Yield a member and a text for each evaluation that met a NaN or an infinity."""
    if directory.option("eval_episodes") == 0:
        return
    eval_sets = ["", *directory.option("eval_sets", {})]  # The main evaluation is the set "".
    for member, outcome in enumerate(directory.summary["members"]):
        for eval_set in eval_sets:
            text = _describe_evaluation(directory, member, outcome, eval_set)
            if text is not None:
                yield member, text


def _describe_evaluation(
    directory: RunDirectory, member: int, outcome: dict[str, Any], eval_set: str
) -> str | None:
    """The warning for one member's evaluation named `eval_set`, or None if it met no NaN."""
    share = outcome.get(eval_column(eval_set, "nonfinite_share"), 0)
    if 0 < share < 1:
        meaning = f"{share:.0%} of the episodes gave NaN, so it has no score"
    elif outcome.get(eval_column(eval_set, "return"), 0) is None:
        meaning = "the environment or the policy gave NaN or infinity"
    else:
        return None

    if eval_set:
        return f"evaluation on {eval_set}: {meaning}"
    if share:
        return f"evaluation: {meaning}. {_how_to_debug(directory, member)}"
    return f"evaluation: {meaning}"


def _describe_problem(directory: RunDirectory, problem: Problem) -> str:
    """The warning for a problem: in which iteration it began, and what it means."""
    where = f"iteration {problem.iteration}"
    if problem.policy:
        where = f"policy {problem.policy}, {where}"
    if problem.times > 1:
        where += f" and {problem.times - 1} more"

    meaning = _MEANINGS[problem.metric]
    if problem.metric == "nonfinite_steps":
        call = directory.bad_calls.description(problem.member)
        if call is not None and call["field"] is not None:
            meaning = (
                f"the environment's {call['method']} gave NaN or infinity in {call['field']}; "
                f"the step was lost. {_how_to_debug(directory, problem.member)}"
            )
    return f"{where}: {meaning}"


def _how_to_debug(directory: RunDirectory, member: int) -> str:
    command = shlex.join(["purejaxppo", "debug", str(directory.path), "--member", str(member)])
    return f"`{command}`, or run.debug({member}) in Python, names the line"

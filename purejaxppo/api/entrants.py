"""Who plays in `cross_play` and `tournament`: runs' members, each at one or more steps."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from purejaxppo.api.results import Run
from purejaxppo.api.run import load
from purejaxppo.config import PyTree, UsageError
from purejaxppo.config import settings as kind
from purejaxppo.experiment.sweeps import distinct, is_list
from purejaxppo.runner.evaluation import Evaluation
from purejaxppo.runner.pairings import Entrant, check_fit
from purejaxppo.runner.saved import SavedMembers
from purejaxppo.runs.files import Folder

Runs = Run | Folder | Iterable[Run | Folder] | Mapping[str, Run | Folder]
Steps = str | int | Iterable[int]
Members = int | str | Iterable[int] | None

# Pairings grow with the square, and nothing interrupts a compiled program.
_MOST_ENTRANTS = 256


class Roster(NamedTuple):
    entrants: list[Entrant]
    table: pd.DataFrame  # by name: `run`, `member`, `seed` and `step`
    evaluation: Evaluation  # the first entrant's, which all are played in
    params: PyTree


def gather(runs: Runs, members: Members, steps: Steps, greedy: bool | None) -> Roster:
    by_name = _by_name(runs)
    chosen = [
        (name, member, step)
        for name, run in by_name.items()
        for member in _members_of(run, members)
        for step in _steps_of(run, member, steps)
    ]
    if len(chosen) > _MOST_ENTRANTS:
        raise UsageError(
            f"That makes {len(chosen):,} policies, and the limit is {_MOST_ENTRANTS}. Choose "
            "some with members or steps."
        )
    if len(chosen) < 2:
        raise UsageError(
            "Pairings need at least two policies. Train more seeds, name more runs, or train with "
            "keep_every and choose steps."
        )
    has_series = len({each[:2] for each in chosen}) < len(chosen)
    entrants, rows = list[Entrant](), []
    for name, member, step in chosen:
        run = by_name[name]
        trainer, state, trained = _saved(run).state(member, False, step)
        if not entrants:
            evaluation = _saved(run).evaluation(member, greedy)
            params = evaluation.params(state)
        seed = run.summary.seed[member]
        label = f"seed {seed}" if run.summary.seed.is_unique else f"member {member}"
        label = f"{name}: " * (len(by_name) > 1) + label + f" at {trained}" * has_series
        entrants.append(Entrant(label, trainer, trainer.policy(state)))
        rows.append({"name": label, "run": name, "member": member, "seed": seed, "step": trained})
    check_fit(entrants, evaluation.envs)
    return Roster(entrants, pd.DataFrame(rows).set_index("name"), evaluation, params)


def _by_name(runs: Any) -> dict[str, Run]:
    """Unless a mapping names them, by what their paths don't have in common."""
    if isinstance(runs, Mapping):
        return {str(name): _opened(run) for name, run in runs.items()}
    opened = {run.path.resolve(): run for run in map(_opened, runs if is_list(runs) else [runs])}
    shared = os.path.commonpath([path.parent for path in opened]) if opened else ""
    return {path.relative_to(shared).as_posix(): run for path, run in opened.items()}


def _opened(run: Any) -> Run:
    if not isinstance(run, Run | str | os.PathLike):
        raise UsageError(f"runs must be runs or their folders, and not a {type(run).__name__}.")
    return run if isinstance(run, Run) else load(run)


def _saved(run: Run) -> SavedMembers:
    return run._saved  # noqa: SLF001 (it is hidden from users alone)


def _members_of(run: Run, members: Any) -> list[int]:
    if members is not None:
        named = distinct("members", members if is_list(members) else [members])
        return [*dict.fromkeys(map(_saved(run).choose, named))]
    if diverged := run.summary.member[run.summary.diverged].tolist():
        warnings.warn(
            f"Members {diverged} of {run.path} diverged, and are left out.",
            RuntimeWarning,
            stacklevel=2,
        )
    return run.summary.member[~run.summary.diverged].tolist()


def _steps_of(run: Run, member: int, steps: Any) -> list[int | None]:
    """None stands for the last policy."""
    if not isinstance(steps, str):
        return distinct("steps", steps if is_list(steps) else [steps])
    if steps not in ("last", "kept"):
        raise kind.invalid("steps", steps, "last, kept, or a list of kept steps")
    return [*(run.kept_steps(member) if steps == "kept" else ())] or [None]

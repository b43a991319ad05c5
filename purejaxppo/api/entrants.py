"""Choosing and loading the policies that play in `cross_play` and `tournament`.

Each is called an *entrant*. It is a run's member at some step, or a policy given by itself. A kept
step is one at which the option `keep_every` saved the member's policy.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from purejaxppo.api.results import Run
from purejaxppo.api.run import load
from purejaxppo.config import PyTree, UsageError, local_path, settings
from purejaxppo.experiment.sweeps import distinct, is_list
from purejaxppo.runner.evaluation import Evaluation
from purejaxppo.runner.pairings import Entrant, check_fit
from purejaxppo.runner.saved import SavedMembers
from purejaxppo.runs.files import Folder
from purejaxppo.trainer.loading import load_policy
from purejaxppo.trainer.policy import JointPolicy, Policy
from purejaxppo.trainer.trainer import Trainer

Source = Run | Policy | JointPolicy
Runs = Source | Folder | Iterable[Source | Folder] | Mapping[str, Source | Folder]
Steps = str | int | Iterable[int]
Members = int | str | Iterable[int] | None

# The number of pairings is the square of the number of entrants, and Ctrl-C can't interrupt a
# compiled program. So there are limits.
_MOST_ENTRANTS = 256
_MOST_EPISODES = 2**23  # This is for all pairings together.


class Roster(NamedTuple):
    """The entrants, and the environment that they all play in, which is the first run's."""

    entrants: list[Entrant]
    table: pd.DataFrame  # A row for each entrant's name, with `run`, `member`, `seed` and `step`.
    diverged: list[str]  # The members that were left out, such as "member 2 of cooks".
    trainer: Trainer
    evaluation: Evaluation
    params: PyTree  # The environment's parameters.


class _Choice(NamedTuple):
    """An entrant that has yet to be loaded."""

    name: str  # The name of its run, or of the policy.
    member: int | None = None  # It is None for a policy that was given by itself.
    step: int | None = None  # It is None for the member's last policy.


def gather(
    runs: Runs, members: Members, steps: Steps, greedy: bool | None, episodes: int
) -> Roster:
    """Load the entrants, and check that they can play together.

    Args:
        runs: The runs and the policies, or their paths.
        members: Which members of each run play. None means all that didn't diverge.
        steps: Which policies of each member play: "last", "kept", or a list of kept steps.
        greedy: Whether they take the deterministic action. None means as the first run was scored.
        episodes: How many each pairing will play.
    """
    sources = _open_sources(runs)
    chosen, diverged = _choose(sources, members, steps)
    _check_size(chosen, episodes)
    distinct_members = {(choice.name, choice.member) for choice in chosen}
    has_several_steps = len(distinct_members) < len(chosen)

    entrants = []
    rows: list[dict[str, Any]] = []
    host = None  # The first entrant that comes from a run. All play in its environment.
    for name, member, step in chosen:
        source = sources[name]
        if not isinstance(source, Run):
            entrants.append(Entrant(name, source))
            rows.append({"name": name, "run": name})
            continue

        assert member is not None
        trainer, state, steps_trained = _saved(source).state(member, best=False, step=step)
        seed = source.summary.seed[member]
        label = f"seed {seed}" if source.summary.seed.is_unique else f"member {member}"
        if len(sources) > 1:
            label = f"{name}: {label}"
        if has_several_steps:
            label = f"{label} at {steps_trained}"
        entrant = Entrant(label, trainer.policy(state), trainer.config)
        entrants.append(entrant)
        rows.append(
            {"name": label, "run": name, "member": member, "seed": seed, "step": steps_trained}
        )

        if host is None:
            host = entrant
            host_trainer = trainer
            evaluation = _saved(source).evaluation(member, greedy)
            env_params = evaluation.params(state)

    assert host is not None  # `_check_size` has made sure that there is a run.
    check_fit(entrants, host)
    return Roster(entrants, _as_table(rows), diverged, host_trainer, evaluation, env_params)


def _choose(
    sources: Mapping[str, Source], members: Members, steps: Steps
) -> tuple[list[_Choice], list[str]]:
    """The entrants, and the names of the members that are left out because they diverged."""
    chosen = []
    diverged = []
    for name, source in sources.items():
        if not isinstance(source, Run):
            chosen.append(_Choice(name))
            continue
        for member in _members_of(source, members):
            if members is None and source.summary.diverged[member]:
                diverged.append(f"member {member} of {name}")
                continue
            for step in _steps_of(source, member, steps):
                chosen.append(_Choice(name, member, step))
    return chosen, diverged


def _as_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """The entrants' rows as a table, indexed by their names."""
    table = pd.DataFrame(rows).set_index("name")
    if table.member.isna().any():
        # A policy given by itself has none of these. Int64 allows gaps without turning to floats.
        table = table.astype({"member": "Int64", "seed": "Int64", "step": "Int64"})
    return table


def _check_size(chosen: list[_Choice], episodes: int) -> None:
    """Raise a `UsageError` if there are too many or too few entrants, or none from a run."""
    count = len(chosen)
    if count > _MOST_ENTRANTS:
        raise UsageError(
            f"That makes {count:,} policies, and the limit is {_MOST_ENTRANTS}. Choose "
            "some with members or steps."
        )
    if count < 2:
        raise UsageError(
            "Pairings need at least two policies. Train more seeds, name more runs, or train with "
            "keep_every and choose steps."
        )
    if count**2 * episodes > _MOST_EPISODES:
        raise UsageError(
            f"{count} × {count} pairings with {episodes:,} episodes each are more than the limit "
            f"of {_MOST_EPISODES:,} in all. Play at most {_MOST_EPISODES // count**2:,} each, or "
            "choose fewer policies with members or steps."
        )
    if all(choice.member is None for choice in chosen):
        raise UsageError("A policy holds no environment to play in. Name at least one run too.")


def _open_sources(runs: Any) -> dict[str, Source]:
    """Each run and each policy, by name.

    Unless `runs` is a mapping, a name is the path without the folders that all paths share.
    """
    if isinstance(runs, Mapping):
        return {str(name): _open(source) for name, source in runs.items()}
    given = _as_list(runs)
    paths = [_path_of(source) for source in given]
    parents = [path.parent for path in paths if path is not None]
    sources = {}
    for number, path in enumerate(paths):
        if path is None:
            name = f"policy {number}"
        else:
            name = path.relative_to(os.path.commonpath(parents)).as_posix()
        sources[name] = _open(given[number])
    return sources


def _path_of(source: Any) -> Path | None:
    if isinstance(source, Run):
        return source.path.resolve()
    if isinstance(source, str | os.PathLike):
        return local_path(source).resolve()
    return None


def _open(source: Any) -> Source:
    """The run or the policy that `source` is, or that it is the path of."""
    if isinstance(source, Source):
        return source
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"runs must be runs, policies or their paths, and not a {type(source).__name__}."
        )
    if local_path(source).is_file():
        return load_policy(source)
    return load(source)


def _saved(run: Run) -> SavedMembers:
    return run._saved  # noqa: SLF001 (it is private only to keep it out of the public API)


def _members_of(run: Run, members: Any) -> list[int]:
    """The numbers of the run's members that `members` names. None names all of them."""
    if members is None:
        return run.summary.member.tolist()
    named = distinct("members", _as_list(members))
    numbers = [_saved(run).choose(member) for member in named]
    return list(dict.fromkeys(numbers))  # The best member may also have been named by its number.


def _steps_of(run: Run, member: int, steps: Any) -> list[int | None]:
    """The steps whose policies play. None stands for the last policy."""
    if not isinstance(steps, str):
        return distinct("steps", _as_list(steps))
    if steps not in ("last", "kept"):
        raise settings.invalid("steps", steps, "last, kept, or a list of kept steps")
    if steps == "kept":
        kept_steps = run.kept_steps(member)
        if kept_steps:
            return list(kept_steps)
    return [None]


def _as_list(value: Any) -> list[Any]:
    return list(value) if is_list(value) else [value]

"""Who plays in `cross_play` and `tournament`: runs' members at some steps, and lone policies."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from purejaxppo.api.results import Run
from purejaxppo.api.run import load
from purejaxppo.config import PyTree, UsageError, local_path
from purejaxppo.config import settings as kind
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

# Pairings grow with the square, and nothing interrupts a compiled program.
_MOST_ENTRANTS = 256
_MOST_EPISODES = 2**23  # of all pairings together


class Roster(NamedTuple):
    entrants: list[Entrant]
    table: pd.DataFrame  # by name: `run`, `member`, `seed` and `step`
    diverged: list[str]  # the members that were left out, such as "member 2 of cooks"
    # These are the first run's, where all play.
    trainer: Trainer
    evaluation: Evaluation
    params: PyTree


class _Choice(NamedTuple):
    name: str
    member: int | None = None  # None for a lone policy
    step: int | None = None


def gather(
    runs: Runs, members: Members, steps: Steps, greedy: bool | None, episodes: int
) -> Roster:
    """`episodes` is how many each pairing will play."""
    sources = _by_name(runs)
    chosen, diverged = list[_Choice](), list[str]()
    for name, source in sources.items():
        if not isinstance(source, Run):
            chosen.append(_Choice(name))
            continue
        for number in _members_of(source, members):
            if members is None and source.summary.diverged[number]:
                diverged.append(f"member {number} of {name}")
            else:
                chosen += [_Choice(name, number, x) for x in _steps_of(source, number, steps)]
    _check_size(chosen, episodes)

    has_series = len({(each.name, each.member) for each in chosen}) < len(chosen)
    entrants, rows, host = list[Entrant](), list[dict[str, Any]](), None
    for name, member, step in chosen:
        source = sources[name]
        if not isinstance(source, Run):
            entrants.append(Entrant(name, source))
            rows.append({"name": name, "run": name})
            continue
        assert member is not None
        trainer, state, trained = _saved(source).state(member, False, step)
        seed = source.summary.seed[member]
        label = f"seed {seed}" if source.summary.seed.is_unique else f"member {member}"
        if len(sources) > 1:
            label = f"{name}: {label}"
        if has_series:
            label = f"{label} at {trained}"
        entrants.append(Entrant(label, trainer.policy(state), trainer.config))
        rows.append({"name": label, "run": name, "member": member, "seed": seed, "step": trained})
        if host is None:
            evaluation = _saved(source).evaluation(member, greedy)
            host, venue = entrants[-1], (trainer, evaluation, evaluation.params(state))
    assert host is not None
    check_fit(entrants, host)
    table = pd.DataFrame(rows).set_index("name")
    if table.member.isna().any():
        table = table.astype({"member": "Int64", "seed": "Int64", "step": "Int64"})
    return Roster(entrants, table, diverged, *venue)


def _check_size(chosen: list[_Choice], episodes: int) -> None:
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
    if all(each.member is None for each in chosen):
        raise UsageError("A policy holds no environment to play in. Name at least one run too.")


def _by_name(runs: Any) -> dict[str, Source]:
    """Unless a mapping names them, by what their paths don't have in common."""
    if isinstance(runs, Mapping):
        return {str(name): _opened(each) for name, each in runs.items()}
    given = list(runs) if is_list(runs) else [runs]
    paths = [_path_of(each) for each in given]
    parents = [path.parent for path in paths if path is not None]
    named = {}
    for number, (each, path) in enumerate(zip(given, paths, strict=True)):
        if path is None:
            named[f"policy {number}"] = _opened(each)
        else:
            named[path.relative_to(os.path.commonpath(parents)).as_posix()] = _opened(each)
    return named


def _path_of(given: Any) -> Path | None:
    if isinstance(given, Run):
        return given.path.resolve()
    return local_path(given).resolve() if isinstance(given, str | os.PathLike) else None


def _opened(given: Any) -> Source:
    if isinstance(given, Source):
        return given
    if not isinstance(given, str | os.PathLike):
        raise UsageError(
            f"runs must be runs, policies or their paths, and not a {type(given).__name__}."
        )
    return load_policy(given) if local_path(given).is_file() else load(given)


def _saved(run: Run) -> SavedMembers:
    return run._saved  # noqa: SLF001 (it is hidden from users alone)


def _members_of(run: Run, members: Any) -> list[int]:
    if members is None:
        return run.summary.member.tolist()
    named = distinct("members", members if is_list(members) else [members])
    return list(dict.fromkeys(_saved(run).choose(each) for each in named))


def _steps_of(run: Run, member: int, steps: Any) -> list[int | None]:
    """None stands for the last policy."""
    if not isinstance(steps, str):
        return distinct("steps", steps if is_list(steps) else [steps])
    if steps not in ("last", "kept"):
        raise kind.invalid("steps", steps, "last, kept, or a list of kept steps")
    return [*(run.kept_steps(member) if steps == "kept" else ())] or [None]

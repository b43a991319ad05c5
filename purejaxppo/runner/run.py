"""Training many members with one call."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from purejaxppo.population.groups import form_groups
from purejaxppo.population.members import Member
from purejaxppo.runner.experiment import plan_members
from purejaxppo.runner.loop import Loop
from purejaxppo.runner.progress import Progress
from purejaxppo.runner.results import Result, Run


def run(
    experiment: Any,
    *,
    seeds: int | Iterable[int] | None = None,
    seed: int | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Run:
    """Train every seed with every combination in `sweep`, and evaluate each.

    `experiment` is a preset's name, a TOML file, an environment or its id, or a `PPO`.
    `seeds` is a list, or a count upwards from `seed`. `settings` are fields of `Config` and
    `Hyper`, `env_options` and `env_params`. `progress` shows or hides the bar, which by default
    shows in a terminal or a notebook.
    """
    given = {"seeds": seeds, "seed": seed, "sweep": sweep}
    changes = settings | {name: value for name, value in given.items() if value is not None}
    finished = train(prepare(plan_members(experiment, changes)), progress)
    for result in finished._results:
        for sentence, _ in result.troubles():
            warnings.warn(sentence, RuntimeWarning, stacklevel=2)
    return finished


def prepare(members: Sequence[Member]) -> list[Loop]:
    return [Loop(group) for group in form_groups(members)]


def train(loops: Sequence[Loop], show_progress: bool | None) -> Run:
    results: list[Result] = []
    total = sum(_steps(loop, loop.group.ppo.config.iterations) for loop in loops)
    with closing(Progress(total, show_progress)) as progress:
        for loop in loops:
            results += _train_group(loop, progress)
    return Run(
        results,
        train_seconds=sum(loop.train_seconds for loop in loops),
        compile_seconds=sum(loop.compile_seconds for loop in loops),
    )


def _train_group(loop: Loop, progress: Progress) -> list[Result]:
    progress.say("compiling")
    loop.compile()
    chunks, done = [], 0
    for chunk in loop.train():
        chunks.append(chunk)
        steps = _steps(loop, next(iter(chunk.values())).shape[1])
        done += steps
        progress.advance(steps, done / loop.train_seconds, chunk)
    metrics = {name: np.hstack([chunk[name] for chunk in chunks]) for name in chunks[0]}
    returns = loop.evaluate()
    return [
        Result(
            member,
            loop.group.ppo,
            loop.state,
            slot,
            metrics={name: values[slot] for name, values in metrics.items()},
            eval_returns={
                agent: float(returns[agent][slot]) for agent in loop.group.ppo._envs.agents
            },
        )
        for slot, member in enumerate(loop.group.members)
    ]


def _steps(loop: Loop, iterations: int) -> int:
    return len(loop.group.members) * iterations * loop.group.ppo.config.batch_steps

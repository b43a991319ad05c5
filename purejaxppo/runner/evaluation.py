"""What a run's evaluation plays: which environment, with which parameters, and for how long."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from purejaxppo.config import (
    Options,
    PyTree,
    UsageError,
    blaming,
    settings,
    unknown_name,
)
from purejaxppo.config.eval_sets import SHARES, eval_column
from purejaxppo.core.state import Metrics, TrainState
from purejaxppo.environments.params import checked_changes, with_parts
from purejaxppo.environments.registry import vectorise
from purejaxppo.environments.spaces import named_parts
from purejaxppo.environments.vector import VectorEnv, strongly_typed
from purejaxppo.experiment.groups import MemberGroup, build_env
from purejaxppo.trainer.trainer import Trainer


class Evaluation:
    """Called with one member's state and a key, it gives the columns `names` and `shares`."""

    def __init__(
        self, group: MemberGroup, options: Options, greedy: bool | None = None, eval_set: str = ""
    ) -> None:
        self._trainer, self._options = group.trainer, options
        self._column = partial(eval_column, eval_set)
        env, arguments, changes = options.played_in(eval_set)
        self.greedy = not options.eval_sampled if greedy is None else greedy
        self.is_rebuilt = env is not None or bool(arguments)
        self.envs = group.trainer.fixed_envs if changes else group.trainer.envs
        self._kept: set[str] = set()  # parameters that the members changed, and so still do
        if self.is_rebuilt:
            member = group.members[0]
            source, all_arguments = env, arguments
            if env is None:
                source, all_arguments = member.env, {**member.env_options, **arguments}
            built = build_env(source, all_arguments, options.ranking)
            self.envs = vectorise(group.trainer.adapted(built))
            group.trainer.check_environment(self.envs)
            if env is None:
                given = _params_given(arguments, group.trainer.envs, self.envs)
                self._kept = _params_changed(group) - given
            _check_alike(group.trainer.envs, self.envs)
        elif self.envs.on_host and options.eval_every:
            # In training's own pool, it would take the place of a lone simulator.
            self.envs = vectorise(group.trainer.env)
        setting = "env_params" if eval_set else "eval_env_params"
        self._changes = checked_changes(setting, self.envs.default_params, changes)
        agents = self.envs.agents if self.envs.is_multi_agent else ()
        total = self._column("return")
        self.names = [total, *(f"{agent}/{total}" for agent in agents)]
        self.names += map(self._column, self.envs.metric_names)
        self.shares = [*map(self._column, SHARES)]

    @property
    def episodes(self) -> int:
        return self._options.eval_episodes

    @property
    def max_steps(self) -> int | None:
        return self._options.eval_max_steps

    def params(self, state: TrainState) -> PyTree:
        params = self._trainer.schedule.final_params(state.env_params, state.hyper)
        if self.is_rebuilt:
            kept = {name: x for name, x in named_parts(params).items() if name in self._kept}
            params = with_parts(self.envs.default_params, kept)
        return strongly_typed(with_parts(params, self._changes))

    def __call__(self, state: TrainState, key: jax.Array) -> Metrics:
        how = self.episodes, self.greedy, self.max_steps
        returns, info, is_cut = self._trainer.play(self.envs, state, self.params(state), key, *how)
        total = sum(returns[agent] for agent in self.envs.agents)
        found: dict[str, Any] = {self._column("return"): total}
        found |= {f"{agent}/{self._column('return')}": x for agent, x in returns.items()}
        found |= {self._column(name): x for name, x in info.items()}
        # One episode without a number leaves no score, since the rest would be a biased sample.
        means = {name: found[name].mean() for name in self.names}
        return means | dict(zip(self.shares, (is_cut.mean(), jnp.isnan(total).mean()), strict=True))


def evaluation_key(state: TrainState, seed: Any) -> jax.Array:
    # Iterations count up from 0, so training never uses this key.
    return jax.random.fold_in(jax.random.fold_in(state.key, np.uint32(2**32 - 1)), seed)


def evaluations_of(
    group: MemberGroup, options: Options, greedy: bool | None
) -> dict[str, Evaluation]:
    """By set, with the main one under "". There are none where evaluation is off."""
    evaluations = {}
    for name in ("", *options.eval_sets) if options.eval_episodes else ():
        with blaming(f"eval_sets.{name}") if name else nullcontext():
            evaluations[name] = Evaluation(group, options, greedy, name)
    return evaluations


def _params_changed(group: MemberGroup) -> set[str]:
    """The names of the parameters that the members or their schedule set."""
    names = {name for member in group.members for name in member.env_params}
    return names | set(group.trainer.schedule.written_params)


def _params_given(arguments: Mapping[str, Any], trained: VectorEnv, played: VectorEnv) -> set[str]:
    """The parameters that an evaluation's own `env_options` set. They win over training's."""
    names = set(settings.dotted(arguments))
    before = named_parts(trained.default_params)
    for name, default in named_parts(played.default_params).items():
        if name in before and not np.array_equal(default, before[name]):
            names.add(name)
    return names


def check_simulators(trainer: Trainer, options: Options, evaluation: Evaluation) -> None:
    trained, played = trainer.envs, evaluation.envs
    if options.eval_every and played.on_host and trained.env.shares_simulators(played.env):
        trainer.refuse(
            "With eval_every, each evaluation would take training's only simulators, and cut its "
            "episodes short. Pass a function that builds a new environment at each call, or give "
            "evaluation an environment of its own, as with eval_env."
        )


def check_ranking(options: Options, envs: VectorEnv) -> None:
    known = ["episode_return", *envs.metric_names]
    if options.ranking.metric not in known:
        raise unknown_name(
            "metric in rank_by:", options.ranking.metric, envs.renamed(dict.fromkeys(known))
        )


def misfits(first: VectorEnv, second: VectorEnv) -> Iterator[tuple[str, Any, Any]]:
    """Each part of an agent's spaces that differs, with what it is in the one and in the other."""

    def meaning(envs: VectorEnv) -> dict[str, Any]:
        """The bounds of an observed Box may differ, since a network doesn't read them."""
        obs = jax.tree.map(lambda x: str(x.shape) if isinstance(x, Box) else x, envs.obs_spaces)
        return named_parts({"obs": obs, "action": envs.action_spaces})

    ours, theirs = meaning(first), meaning(second)
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            yield name, ours.get(name, "absent"), theirs.get(name, "absent")


def _check_alike(trained: VectorEnv, other: VectorEnv) -> None:
    for name, ours, theirs in misfits(trained, other):
        raise UsageError(
            f"The environment for evaluation needs the same agents and spaces, but {name} is "
            f"{theirs} in it, and {ours} in training."
        )
    if other.on_host and not trained.on_host:
        raise settings.invalid(
            "eval_env", type(other.env).__name__, "a JAX environment, as training does"
        )

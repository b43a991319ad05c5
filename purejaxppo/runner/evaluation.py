"""What a run's evaluation plays: which environment, with which parameters, and for how long.

A group is the members that can share compiled code. Besides its main evaluation, a run has one for
each entry of the option `eval_sets`. A column is a named result, such as `eval_return`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from purejaxppo.config import Options, PyTree, UsageError, blaming, settings, unknown_name
from purejaxppo.config.eval_sets import SHARES, eval_column
from purejaxppo.core.state import Metrics, TrainState
from purejaxppo.environments.params import checked_changes, with_parts
from purejaxppo.environments.registry import vectorise
from purejaxppo.environments.spaces import named_parts
from purejaxppo.environments.vector import VectorEnv, strongly_typed
from purejaxppo.experiment.groups import MemberGroup, build_env
from purejaxppo.trainer.trainer import Trainer


class Evaluation:
    """One evaluation of a group's members. Call it with one member's state and a key to play it.

    Args:
        group: The members to evaluate.
        options: The run's options. Those that begin with `eval_` apply.
        greedy: Whether to take the most likely actions. With None, `eval_sampled` decides.
        eval_set: A name in the option `eval_sets`, or "" for the main evaluation.

    Attributes:
        envs: The environment that is played.
        is_rebuilt: Whether `envs` was built for evaluation, from another `env` or `env_options`.
        names: The columns of scores, such as `eval_return`.
        shares: The columns for the shares of the episodes that were cut short, and that gave NaN.
    """

    def __init__(
        self, group: MemberGroup, options: Options, greedy: bool | None = None, eval_set: str = ""
    ) -> None:
        self._trainer = group.trainer
        self._options = options
        self._eval_set = eval_set
        if greedy is None:
            greedy = not options.eval_sampled
        self.greedy = greedy

        env, env_options, env_params = options.played_in(eval_set)
        self.is_rebuilt = env is not None or bool(env_options)
        self.envs = group.trainer.fixed_envs if env_params else group.trainer.envs
        # These parameters keep their values from training, though the environment is rebuilt.
        self._inherited_params: set[str] = set()
        if self.is_rebuilt:
            self.envs = _build_envs(group, options, env, env_options)
            if env is None:
                overridden = _params_set_by_options(env_options, group.trainer.envs, self.envs)
                self._inherited_params = _params_set_in_training(group) - overridden
            _check_compatible(group.trainer.envs, self.envs)
        elif self.envs.on_host and options.eval_every:
            # This makes a separate pool of simulators. In training's pool, evaluation could evict
            # a simulator that is in the middle of an episode.
            self.envs = vectorise(group.trainer.env)
        setting = "env_params" if eval_set else "eval_env_params"
        self._changed_params = checked_changes(setting, self.envs.default_params, env_params)

        self.names = [self._column("return")]
        if self.envs.is_multi_agent:
            self.names += [f"{agent}/{self._column('return')}" for agent in self.envs.agents]
        self.names += [self._column(name) for name in self.envs.metric_names]
        self.shares = [self._column(name) for name in SHARES]

    @property
    def episodes(self) -> int:
        """How many episodes each member plays."""
        return self._options.eval_episodes

    @property
    def max_steps(self) -> int | None:
        """The option that limits an episode's length in evaluation, if it is set."""
        return self._options.eval_max_steps

    def params(self, state: TrainState) -> PyTree:
        """The environment's parameters for one member. Scheduled ones have their final values."""
        params = self._trainer.schedule.final_params(state.env_params, state.hyper)
        if self.is_rebuilt:
            inherited = {}
            for name, value in named_parts(params).items():
                if name in self._inherited_params:
                    inherited[name] = value
            params = with_parts(self.envs.default_params, inherited)
        return strongly_typed(with_parts(params, self._changed_params))

    def __call__(self, state: TrainState, key: jax.Array) -> Metrics:
        """Play the episodes, and return a scalar for each column in `names` and `shares`."""
        returns, info, is_cut_short = self._trainer.play(
            self.envs, state, self.params(state), key, self.episodes, self.greedy, self.max_steps
        )
        total_return = sum(returns[agent] for agent in self.envs.agents)
        by_episode: dict[str, Any] = {self._column("return"): total_return}
        for agent, agent_return in returns.items():
            by_episode[f"{agent}/{self._column('return')}"] = agent_return
        for name, values in info.items():
            by_episode[self._column(name)] = values

        # One episode with a NaN makes the mean NaN. That is meant: the other episodes alone would
        # be a biased sample.
        columns = {name: by_episode[name].mean() for name in self.names}
        columns[self._column("cut_share")] = is_cut_short.mean()
        columns[self._column("nonfinite_share")] = jnp.isnan(total_return).mean()
        return columns

    def _column(self, name: str) -> str:
        return eval_column(self._eval_set, name)


def evaluation_key(state: TrainState, seed: Any) -> jax.Array:
    """The random key for evaluating one member with this `seed`."""
    # Training folds in the iteration, which counts up from 0 and never reaches this number.
    key = jax.random.fold_in(state.key, np.uint32(2**32 - 1))
    return jax.random.fold_in(key, seed)


def evaluations_of(
    group: MemberGroup, options: Options, greedy: bool | None
) -> dict[str, Evaluation]:
    """The main evaluation under "", and each of `eval_sets` under its name.

    There are none if `eval_episodes` is 0.
    """
    if not options.eval_episodes:
        return {}
    evaluations = {"": Evaluation(group, options, greedy)}
    for name in options.eval_sets:
        with blaming(f"eval_sets.{name}"):
            evaluations[name] = Evaluation(group, options, greedy, name)
    return evaluations


def check_simulators(trainer: Trainer, options: Options, evaluation: Evaluation) -> None:
    """Refuse `eval_every` if evaluation and training would need the very same simulators."""
    if not options.eval_every or not evaluation.envs.on_host:
        return
    if trainer.envs.env.shares_simulators(evaluation.envs.env):
        trainer.refuse(
            "With eval_every, each evaluation would take training's only simulators, and cut its "
            "episodes short. Pass a function that builds a new environment at each call, or give "
            "evaluation an environment of its own, as with eval_env."
        )


def check_ranking(options: Options, envs: VectorEnv) -> None:
    """Refuse a `rank_by` that names a metric which `envs` doesn't report."""
    known = ["episode_return", *envs.metric_names]
    if options.ranking.metric not in known:
        raise unknown_name(
            "metric in rank_by:", options.ranking.metric, envs.renamed(dict.fromkeys(known))
        )


class Mismatch(NamedTuple):
    """Something that should be equal in two places, with its value in each."""

    name: str
    first: Any
    second: Any


def mismatched_spaces(first: VectorEnv, second: VectorEnv) -> list[Mismatch]:
    """The parts of the agents' observation and action spaces in which two environments differ."""
    first_spaces = _comparable_spaces(first)
    second_spaces = _comparable_spaces(second)
    mismatches = []
    for name in sorted(first_spaces.keys() | second_spaces.keys()):
        if first_spaces.get(name) != second_spaces.get(name):
            in_first = first_spaces.get(name, "absent")
            in_second = second_spaces.get(name, "absent")
            mismatches.append(Mismatch(name, in_first, in_second))
    return mismatches


def _comparable_spaces(envs: VectorEnv) -> dict[str, Any]:
    """The spaces by dotted name. An observed Box counts by its shape, and its bounds may differ."""

    def without_bounds(space: Any) -> Any:
        return str(space.shape) if isinstance(space, Box) else space

    obs_spaces = jax.tree.map(without_bounds, envs.obs_spaces)
    return named_parts({"obs": obs_spaces, "action": envs.action_spaces})


def _build_envs(
    group: MemberGroup, options: Options, env: Any, env_options: Mapping[str, Any]
) -> VectorEnv:
    """Build `env`, or if that is None, training's environment with `env_options` added."""
    if env is None:
        member = group.members[0]
        env = member.env
        env_options = {**member.env_options, **env_options}
    built = build_env(env, env_options, options.ranking)
    envs = vectorise(group.trainer.adapted(built))
    group.trainer.check_environment(envs)
    return envs


def _params_set_in_training(group: MemberGroup) -> set[str]:
    """The names of the environment's parameters that the members or their schedule set."""
    names = set(group.trainer.schedule.written_params)
    for member in group.members:
        names.update(member.env_params)
    return names


def _params_set_by_options(
    env_options: Mapping[str, Any], training_envs: VectorEnv, eval_envs: VectorEnv
) -> set[str]:
    """The parameters that an evaluation's `env_options` name, or whose defaults they change."""
    names = set(settings.dotted(env_options))
    training_defaults = named_parts(training_envs.default_params)
    for name, default in named_parts(eval_envs.default_params).items():
        if name in training_defaults and not np.array_equal(default, training_defaults[name]):
            names.add(name)
    return names


def _check_compatible(training_envs: VectorEnv, eval_envs: VectorEnv) -> None:
    """Raise a `UsageError` unless a policy from `training_envs` can play in `eval_envs`."""
    mismatches = mismatched_spaces(training_envs, eval_envs)
    if mismatches:
        name, in_training, in_evaluation = mismatches[0]
        raise UsageError(
            f"The environment for evaluation needs the same agents and spaces, but {name} is "
            f"{in_evaluation} in it, and {in_training} in training."
        )
    if eval_envs.on_host and not training_envs.on_host:
        raise settings.invalid(
            "eval_env", type(eval_envs.env).__name__, "a JAX environment, as training does"
        )

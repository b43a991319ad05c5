"""What a run's evaluation plays: which environment, with which parameters, and for how long."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

from purejaxppo.config import (
    Options,
    PyTree,
    UsageError,
    refuse_unless_stored,
    settings,
    unknown_name,
)
from purejaxppo.core.state import Metrics, TrainState
from purejaxppo.core.statistics import ratio_or_nan
from purejaxppo.environments.params import checked_changes, with_parts
from purejaxppo.environments.registry import vectorise
from purejaxppo.environments.spaces import named_parts
from purejaxppo.environments.vector import VectorEnv, strongly_typed
from purejaxppo.experiment.groups import MemberGroup, build_env
from purejaxppo.runs.directory import SHARES


class Evaluation:
    """Called with one member's state and a key, it gives the columns `names` and `SHARES`."""

    def __init__(self, group: MemberGroup, options: Options, greedy: bool | None = None) -> None:
        self._trainer, self._options = group.trainer, options
        self.greedy = not options.eval_sampled if greedy is None else greedy
        self._is_rebuilt = options.eval_env is not None or bool(options.eval_env_options)
        self.envs = group.trainer.fixed_envs if options.eval_env_params else group.trainer.envs
        self._kept: set[str] = set()  # parameters that the members changed, and so still do
        if self._is_rebuilt:
            member, env, arguments = group.members[0], options.eval_env, options.eval_env_options
            if env is None:
                env, arguments = member.env, {**member.env_options, **arguments}
                self._kept = {name for each in group.members for name in each.env_params}
                scheduled = (x for x in member.config.schedule if x.startswith("env_params."))
                self._kept |= {name.removeprefix("env_params.") for name in scheduled}
            self.envs = vectorise(group.trainer.adapted(build_env(env, arguments, options.ranking)))
            _check_alike(group.trainer.envs, self.envs)
        self._changes = checked_changes(
            "eval_env_params", self.envs.default_params, options.eval_env_params
        )
        agents = self.envs.agents if self.envs.is_multi_agent else ()
        self.names = ["eval_return", *(f"{agent}/eval_return" for agent in agents)]
        self.names += [f"eval_{name}" for name in self.envs.metric_names]

    @property
    def episodes(self) -> int:
        return self._options.eval_episodes

    @property
    def max_steps(self) -> int | None:
        return self._options.eval_max_steps

    def params(self, state: TrainState) -> PyTree:
        params = self._trainer.schedule.final_params(state.env_params, state.hyper)
        if self._is_rebuilt:
            kept = {name: x for name, x in named_parts(params).items() if name in self._kept}
            params = with_parts(self.envs.default_params, kept)
        return strongly_typed(with_parts(params, self._changes))

    def __call__(self, state: TrainState, key: jax.Array) -> Metrics:
        how = self.episodes, self.greedy, self.max_steps
        returns, info, is_cut = self._trainer.play(self.envs, state, self.params(state), key, *how)
        total = sum(returns[agent] for agent in self.envs.agents)
        found: dict[str, Any] = {"eval_return": total}
        found |= {f"{agent}/eval_return": x for agent, x in returns.items()}
        found |= {f"eval_{name}": x for name, x in info.items()}
        means = {name: _mean_of_finite(found[name]) for name in self.names}
        return means | dict(zip(SHARES, (is_cut.mean(), jnp.isnan(total).mean()), strict=True))


def _mean_of_finite(x: jax.Array) -> jax.Array:
    is_finite = jnp.isfinite(x)
    return ratio_or_nan(jnp.where(is_finite, x, 0.0).sum(), is_finite.sum())


def check_simulators(options: Options, trained: VectorEnv, played: VectorEnv) -> None:
    if options.eval_every and played is trained and trained.on_host and trained.env.is_sole:
        refuse_unless_stored(
            "With eval_every, each evaluation would take training's only simulators, and cut its "
            "episodes short. Pass a function that builds the environment, or set eval_env."
        )


def check_ranking(options: Options, envs: VectorEnv) -> None:
    known = ["episode_return", *envs.metric_names]
    if options.ranking.metric not in known:
        raise unknown_name(
            "metric in rank_by:", options.ranking.metric, envs.renamed(dict.fromkeys(known))
        )


def _check_alike(trained: VectorEnv, other: VectorEnv) -> None:
    def meaning(envs: VectorEnv) -> dict[str, Any]:
        """The bounds of an observed Box may differ, since a network doesn't read them."""
        obs = jax.tree.map(lambda x: str(x.shape) if isinstance(x, Box) else x, envs.obs_spaces)
        return named_parts({"obs": obs, "action": envs.action_spaces})

    ours, theirs = meaning(trained), meaning(other)
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise UsageError(
                f"The environment for evaluation needs the same agents and spaces, but {name} is "
                f"{theirs.get(name, 'absent')} in it, and {ours.get(name, 'absent')} in training."
            )
    if other.on_host and not trained.on_host:
        raise settings.invalid(
            "eval_env", type(other.env).__name__, "a JAX environment, as training does"
        )

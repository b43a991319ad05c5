"""A *team* is the agents that follow one policy. A lone agent is a team of one."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import (
    AxisName,
    Config,
    Hyper,
    Number,
    PyTree,
    UsageError,
    algorithms,
    resolve,
    settings_of,
    split_settings,
    unknown_name,
)
from purejaxppo.core import Learner, LearnerState
from purejaxppo.core.learner import Observation
from purejaxppo.core.normalisers import Moments, start_obs_stats
from purejaxppo.core.optimizers import check_optimizer
from purejaxppo.environments.vector import VectorEnv, strongly_typed
from purejaxppo.kernels.batching import member_by_member
from purejaxppo.networks import Model
from purejaxppo.networks.history import history_of
from purejaxppo.networks.network import has_critic_shape
from purejaxppo.trainer import checks, guards
from purejaxppo.trainer.extensions import Extensions
from purejaxppo.trainer.schedule import LEARNING_RATES


class Team:
    """What is fixed about one policy. Its arrays have a row for each agent in each environment."""

    def __init__(self, name: str, agents: tuple[str, ...], envs: VectorEnv, config: Config) -> None:
        self.name, self.agents = name, agents
        static, self.own_hyper = split_settings(config.algorithm, config.policies.get(name, {}))
        config = config.replace(**static)
        checks.check_team(name, agents, envs, config)
        joint_space = _all_that_is_read(envs, config) if config.central_critic else None
        own_spaces = envs.obs_spaces[agents[0]], envs.action_spaces[agents[0]]
        self.model = Model(config.for_network(), *own_spaces, joint_space)
        self.algorithm = algorithms.load(config.algorithm)
        named = vars(config).keys() & {*self.algorithm.SETTINGS, "optimizer"} & config.given.keys()
        self.config = config.replace(**{key: resolve(vars(config)[key]) for key in named})
        self.learner = Learner(self.config, self.model, agents, self.call("act"))
        self.extensions = Extensions(self.learner, name, envs)
        self.param_shapes = self.model.param_shapes | self.extensions.param_shapes
        check_optimizer(self.config.optimizer, self.param_shapes)
        has_critic_head = any(head.trunk == "critic" for head in self.model.heads.values())
        if has_critic_shape(config) and not (has_critic_head or self.keeps_arrays):
            raise UsageError(
                f"{algorithms.label(config.algorithm)} has no critic, so critic_hidden and "
                "critic_network have no effect. Drop them."
            )

    def call(self, function: str) -> Any:
        return algorithms.function(self.config.algorithm, self.algorithm, function)

    def init(self, key: jax.Array) -> LearnerState:
        trained, extension_states = self.extensions.init(jax.random.fold_in(key, 1))
        params = member_by_member(self.model.init)(key) | trained
        state = LearnerState(
            params=params,
            opt_state=self.learner.init_optimizer(params),
            obs_stats=start_obs_stats(self.model),
            return_stats=Moments.start(rules=self.model.rules),
            algorithm=None,
            extensions=extension_states,
        )
        own = member_by_member(
            lambda *given: strongly_typed(self.call("init")(self.learner, *given))
        )
        return state.replace(algorithm=own(state, jax.random.fold_in(key, 2)))

    @cached_property
    def algorithm_shapes(self) -> PyTree:
        return jax.eval_shape(lambda: self.init(jax.random.key(0))).algorithm

    @property
    def keeps_arrays(self) -> bool:
        return any(x.size > 1 for x in jax.tree.leaves(self.algorithm_shapes))

    @property
    def may_differ_by_device(self) -> bool:
        """Whether its algorithm might keep other arrays on each, as a replay buffer would."""
        return not getattr(self.algorithm, "SAME_ON_ALL_DEVICES", False) and self.keeps_arrays

    @property
    def inherits(self) -> Mapping[str, str | None]:
        """The parts of the algorithm's state that `init_from` hands down."""
        return algorithms.optional_part(self.config.algorithm, "INHERITED", {})

    def learner_at(self, progress: Number, axis_name: AxisName) -> Learner:
        """For one iteration."""
        return dataclasses.replace(self.learner, progress=progress, axis_name=axis_name)

    def anneals(self, hyper: Hyper, rate: str = "lr") -> bool:
        """A schedule takes the place of annealing, for the policies whose rate it sets."""
        scheduled = self.config.schedule
        follows_the_runs = rate in scheduled and rate not in hyper.policies.get(self.name, {})
        is_scheduled = follows_the_runs or f"policies.{self.name}.{rate}" in scheduled
        return self.config.anneal_lr and not is_scheduled

    def hyper_at(self, hyper: Hyper, iteration: jax.Array) -> Hyper:
        """With the policy's own values. Annealing brings `lr` to 0 after the last iteration."""
        own: dict[str, Any] = dict(hyper.policies.get(self.name, {}))
        defaults: Any = self.extensions.defaults
        own["extra"] = defaults | hyper.extra | own.get("extra", {})
        left = jnp.maximum(1 - iteration / self.config.iterations, 0.0).astype("float32")
        for name in LEARNING_RATES:
            rate = own.get(name, vars(hyper).get(name))
            if rate is not None and self.anneals(hyper, name):
                own[name] = rate * left
        return hyper.with_values(**own, policies={})

    def reads(self, setting: str) -> bool:
        """Whether a sweep over it could change anything."""
        declared = settings_of(self.config.algorithm).get(setting.partition(".")[0])
        unused: set[str] = getattr(self.algorithm, "unused", lambda _: set())(self.config)
        if declared is None or (declared.needs and not getattr(self.config, declared.needs)):
            return setting.startswith("env")
        return setting not in self.model.unused_settings() | unused

    def observe(self, obs: Mapping[str, PyTree], first: jax.Array) -> Observation:
        obs = guards.made_finite(obs)
        joint = self.repeat(obs) if self.config.central_critic else None
        return Observation(self.to_rows(obs), joint, self.repeat(first))

    def to_rows(self, by_agent: Mapping[str, PyTree]) -> PyTree:
        """[envs, ...] for each agent to [envs × agents, ...]."""
        return jax.tree.map(
            lambda *xs: jnp.stack(xs, axis=1).reshape(-1, *xs[0].shape[1:]),
            *(by_agent[agent] for agent in self.agents),
        )

    def from_rows(self, rows: PyTree) -> dict[str, PyTree]:
        count = len(self.agents)
        by_env = jax.tree.map(lambda x: x.reshape(len(x) // count, count, *x.shape[1:]), rows)
        return {
            agent: jax.tree.map(lambda x, i=i: x[:, i], by_env)
            for i, agent in enumerate(self.agents)
        }

    def repeat(self, by_env: PyTree) -> PyTree:
        """[envs, ...] to [envs × agents, ...]."""
        return self.to_rows(dict.fromkeys(self.agents, by_env))


def _all_that_is_read(envs: VectorEnv, config: Config) -> dict[str, PyTree]:
    """Each agent's observation space, with its history."""
    spaces = envs.obs_spaces
    histories = {a: history_of(config, spaces[a], envs.action_spaces[a]) for a in envs.agents}
    return {agent: x.space if x else spaces[agent] for agent, x in histories.items()}


def form_teams(envs: VectorEnv, config: Config) -> dict[str, Team]:
    """The teams by policy name, in the order of their first agents."""
    policy_of = resolve(config.policy_of)
    if isinstance(policy_of, Mapping):
        for agent in policy_of.keys() - set(envs.agents):
            raise unknown_name("agent in policy_of:", agent, envs.agents)
        if missing := [agent for agent in envs.agents if agent not in policy_of]:
            raise UsageError(f"policy_of names no policy for {', '.join(missing)}.")
        policy_of = policy_of.get
    elif isinstance(policy_of, str):
        policy_of = {"separate": lambda agent: agent, "shared": lambda _: "shared"}[policy_of]

    followers: dict[str, list[str]] = {}
    for agent in envs.agents:
        name = policy_of(agent)
        if not isinstance(name, str):
            raise UsageError(f"policy_of gave {name!r} for {agent}, but a policy's name is text.")
        followers.setdefault(name, []).append(agent)
    for name in config.policies.keys() - followers.keys():
        raise unknown_name("policy in policies:", name, followers)
    return {name: Team(name, tuple(agents), envs, config) for name, agents in followers.items()}

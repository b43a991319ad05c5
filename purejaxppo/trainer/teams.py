"""A *team* is the agents that follow one policy. A lone agent is a team of one."""

import dataclasses
from collections.abc import Callable, Mapping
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
from purejaxppo.networks.network import has_critic_settings
from purejaxppo.trainer import checks, guards
from purejaxppo.trainer.extensions import Extensions
from purejaxppo.trainer.schedule import LEARNING_RATES


class Team:
    """What is fixed about one policy: its agents, settings, network, algorithm and extensions.

    The policy's arrays have a *row* for each of its agents in each environment.

    Attributes:
        name: The policy's name.
        agents: The agents that follow it.
        config: The run's settings, with this policy's own values from `Config.policies`.
        own_hyper: The hyperparameters among those own values.
        model: The network.
        algorithm: The algorithm's module.
        learner: What the algorithm's functions are given.
        extensions: The policy's extensions.
        param_shapes: The shapes of all that the optimiser trains.
    """

    def __init__(self, name: str, agents: tuple[str, ...], envs: VectorEnv, config: Config) -> None:
        self.name = name
        self.agents = agents
        own_config, self.own_hyper = split_settings(config.algorithm, config.policies.get(name, {}))
        config = config.replace(**own_config)
        checks.check_team(name, agents, envs, config)

        obs_space = envs.obs_spaces[agents[0]]
        action_space = envs.action_spaces[agents[0]]
        joint_space = _joint_obs_space(envs, config) if config.central_critic else None
        self.model = Model(config.for_network(), obs_space, action_space, joint_space)

        self.algorithm = algorithms.load(config.algorithm)
        self.config = _with_code_loaded(config, [*self.algorithm.SETTINGS, "optimizer"])
        self.learner = Learner(self.config, self.model, agents, self.algorithm_function("act"))
        self.extensions = Extensions(self.learner, name, envs)
        self.param_shapes = self.model.param_shapes | self.extensions.param_shapes
        check_optimizer(self.config.optimizer, self.param_shapes)

        # A critic is either a head of the network, or a network in the algorithm's own state. Any
        # array in that state might be such a network, so it counts as one.
        has_critic_head = any(head.trunk == "critic" for head in self.model.heads.values())
        if has_critic_settings(config) and not (has_critic_head or self.has_arrays_in_state):
            raise UsageError(
                f"{algorithms.label(config.algorithm)} has no critic, so critic_hidden and "
                "critic_network have no effect. Drop them."
            )

    def algorithm_function(self, function: str) -> Any:
        """Look up the algorithm's function of this name: "init", "act" or "learn"."""
        return algorithms.function(self.config.algorithm, self.algorithm, function)

    def init(self, key: jax.Array) -> LearnerState:
        """The policy's state before any training."""
        extension_params, extension_states = self.extensions.init(jax.random.fold_in(key, 1))
        # `member_by_member(f)` is `f`, except that under `vmap` a CPU loops over the members.
        params = member_by_member(self.model.init)(key) | extension_params
        # `model.rules` holds the normalisers' constants, such as the least variance.
        state = LearnerState(
            params=params,
            opt_state=self.learner.init_optimizer(params),
            obs_stats=start_obs_stats(self.model),
            return_stats=Moments.start(rules=self.model.rules),
            algorithm=None,
            extensions=extension_states,
        )

        def init_algorithm(state: LearnerState, key: jax.Array) -> PyTree:
            initial = self.algorithm_function("init")(self.learner, state, key)
            return strongly_typed(initial)  # Python numbers become arrays of a fixed dtype.

        algorithm_state = member_by_member(init_algorithm)(state, jax.random.fold_in(key, 2))
        return state.replace(algorithm=algorithm_state)

    @cached_property
    def algorithm_shapes(self) -> PyTree:
        """The shapes of `state.algorithm`."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0))).algorithm

    @property
    def has_arrays_in_state(self) -> bool:
        """Whether the algorithm's own state holds more than single numbers."""
        return any(leaf.size > 1 for leaf in jax.tree.leaves(self.algorithm_shapes))

    @property
    def may_differ_by_device(self) -> bool:
        """Whether the algorithm's state might differ between devices, as a replay buffer would."""
        is_declared_same = getattr(self.algorithm, "SAME_ON_ALL_DEVICES", False)
        return not is_declared_same and self.has_arrays_in_state

    @property
    def inherits(self) -> Mapping[str, str | None]:
        """The parts of the algorithm's state that `init_from` copies.

        Each part maps to None, or to a setting. If that setting is given, the part isn't copied.
        """
        return algorithms.optional_part(self.config.algorithm, "INHERITED", {})

    def learner_at(self, progress: Number, axis_name: AxisName) -> Learner:
        """The `Learner` for the iteration at this `progress`."""
        return dataclasses.replace(self.learner, progress=progress, axis_name=axis_name)

    def anneals(self, hyper: Hyper, rate: str = "lr") -> bool:
        """Whether the learning rate of this name falls to 0. One that has a schedule doesn't."""
        schedule = self.config.schedule
        if f"policies.{self.name}.{rate}" in schedule:
            return False
        # A schedule for all policies doesn't apply to a policy that has its own value.
        if rate in schedule and rate not in hyper.policies.get(self.name, {}):
            return False
        return self.config.anneal_lr

    def hyper_at(self, hyper: Hyper, iteration: jax.Array) -> Hyper:
        """This policy's hyperparameters in one iteration, with its learning rates annealed.

        Annealing is linear, and would reach 0 one iteration after the last.
        """
        values: dict[str, Any] = dict(hyper.policies.get(self.name, {}))
        extra_defaults: Any = self.extensions.defaults
        values["extra"] = extra_defaults | hyper.extra | values.get("extra", {})
        share_left = jnp.maximum(1 - iteration / self.config.iterations, 0.0).astype("float32")
        for name in LEARNING_RATES:
            rate = values.get(name, vars(hyper).get(name))
            if rate is not None and self.anneals(hyper, name):
                values[name] = rate * share_left
        return hyper.with_values(**values, policies={})

    def reads(self, setting: str) -> bool:
        """Whether this policy uses the setting, so that a sweep over it could change anything."""
        unused: set[str] = set()
        if hasattr(self.algorithm, "unused"):
            unused = self.algorithm.unused(self.config)
        declaration = settings_of(self.config.algorithm).get(setting.partition(".")[0])
        if declaration is None or (
            declaration.needs and not getattr(self.config, declaration.needs)
        ):
            return setting.startswith("env")  # env, env_options and env_params aren't declared
        return setting not in self.model.unused_settings() | unused

    def observe(self, obs: Mapping[str, PyTree], first: jax.Array) -> Observation:
        """What the policy sees, [rows, ...].

        Args:
            obs: Every agent's observation, [envs, ...].
            first: Whether each environment is at the first step of an episode, [envs].
        """
        obs = guards.zero_nonfinite(obs)
        joint = self.repeat(obs) if self.config.central_critic else None
        return Observation(self.to_rows(obs), joint, self.repeat(first))

    def to_rows(self, by_agent: Mapping[str, PyTree]) -> PyTree:
        """Join the agents' arrays [envs, ...] into arrays [envs × agents, ...]."""

        def interleave(*arrays: jax.Array) -> jax.Array:
            stacked = jnp.stack(arrays, axis=1)  # [envs, agents, ...]
            return stacked.reshape(-1, *arrays[0].shape[1:])

        trees = [by_agent[agent] for agent in self.agents]
        return jax.tree.map(interleave, *trees)

    def from_rows(self, rows: PyTree) -> dict[str, PyTree]:
        """Split arrays [envs × agents, ...] into arrays [envs, ...] for each agent."""
        count = len(self.agents)
        by_env = jax.tree.map(lambda x: x.reshape(len(x) // count, count, *x.shape[1:]), rows)
        return {agent: _column(by_env, number) for number, agent in enumerate(self.agents)}

    def repeat(self, by_env: PyTree) -> PyTree:
        """Repeat arrays [envs, ...] for each agent, to get [envs × agents, ...]."""
        return self.to_rows(dict.fromkeys(self.agents, by_env))


def form_teams(envs: VectorEnv, config: Config) -> dict[str, Team]:
    """The teams by policy name, in the order of their first agents."""
    policy_of = _policy_of(config, envs.agents)
    agents_by_policy: dict[str, list[str]] = {}
    for agent in envs.agents:
        name = policy_of(agent)
        if not isinstance(name, str):
            raise UsageError(f"policy_of gave {name!r} for {agent}, but a policy's name is text.")
        agents_by_policy.setdefault(name, []).append(agent)
    for name in config.policies:
        if name not in agents_by_policy:
            raise unknown_name("policy in policies:", name, agents_by_policy)

    teams = {}
    for name, agents in agents_by_policy.items():
        teams[name] = Team(name, tuple(agents), envs, config)
    return teams


def _policy_of(config: Config, agents: tuple[str, ...]) -> Callable[[str], Any]:
    """The setting `policy_of`, as a function from an agent's name to its policy's."""
    policy_of = resolve(config.policy_of)
    if isinstance(policy_of, Mapping):
        for agent in policy_of:
            if agent not in agents:
                raise unknown_name("agent in policy_of:", agent, agents)
        missing = [agent for agent in agents if agent not in policy_of]
        if missing:
            raise UsageError(f"policy_of names no policy for {', '.join(missing)}.")
        return policy_of.get
    if policy_of == "separate":
        return lambda agent: agent
    if policy_of == "shared":
        return lambda agent: "shared"
    return policy_of


def _with_code_loaded(config: Config, names: list[str]) -> Config:
    """`config`, in which each setting in `names` that is `file.py:Name` becomes that object."""
    loaded = {}
    for name in names:
        if name in config.given and name in vars(config):
            loaded[name] = resolve(getattr(config, name))
    return config.replace(**loaded)


def _joint_obs_space(envs: VectorEnv, config: Config) -> dict[str, PyTree]:
    """What a central critic reads: each agent's observation space, with its history."""
    joint_space = {}
    for agent in envs.agents:
        history = history_of(config, envs.obs_spaces[agent], envs.action_spaces[agent])
        joint_space[agent] = history.space if history else envs.obs_spaces[agent]
    return joint_space


def _column(tree: PyTree, number: int) -> PyTree:
    return jax.tree.map(lambda x: x[:, number], tree)

"""Several agents and policies, as the algorithm for one policy sees them.

A policy group is the agents that follow one policy. A lone agent is a group of one.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import Config, PyTree, UsageError, resolve, split_settings, unknown_name
from purejaxppo.environments import spaces
from purejaxppo.environments.info import of_agent
from purejaxppo.environments.vector import VectorEnv
from purejaxppo.networks.model import Model
from purejaxppo.ppo import objectives
from purejaxppo.ppo.extension import Spaces
from purejaxppo.ppo.learner import Learner, Observation
from purejaxppo.trainer import checks, guards
from purejaxppo.trainer.extensions import PolicyExtensions
from purejaxppo.trainer.kernel_choice import KernelChoice
from purejaxppo.trainer.optimizers import flat_optimizer


class PolicyGroup:
    """One policy's `Learner`, whose arrays have a row for each agent in each environment."""

    def __init__(self, name: str, agents: tuple[str, ...], envs: VectorEnv, config: Config) -> None:
        self.name, self.agents = name, agents
        static, self.own_hyper = split_settings(config.policies.get(name, {}))
        self.config = config = config.replace(**static)
        checks.check_group(name, agents, envs, config)
        joint_space = envs.obs_spaces if config.central_critic else None
        own_spaces = envs.obs_spaces[agents[0]], envs.action_spaces[agents[0]]
        self.model = Model(config, *own_spaces, joint_space)
        self.extensions, param_shapes = None, self.model.param_shapes
        if config.extensions and not config.frozen:
            self.extensions = PolicyExtensions(config.extensions, self.model, self._spaces(envs))
            if self.extensions.param_shapes:
                param_shapes = {**param_shapes, "extensions": self.extensions.param_shapes}
        objective = resolve(config.objective)
        objective = objectives.BUILT_IN[objective] if isinstance(objective, str) else objective
        self._has_own_loss = objective not in objectives.BUILT_IN.values() or bool(self.extensions)
        self.learner = Learner(
            name=name,
            config=config,
            model=self.model,
            objective=checks.checked_objective(objective),
            adapts_kl=getattr(objective, "adapts_kl", False),
            make_optimizer=flat_optimizer(config.optimizer, param_shapes),
            postprocess=checks.checked_postprocess(resolve(config.postprocess), self.model),
            is_finite=guards.is_finite,
            extensions=self.extensions,
        )
        self.reads_info = bool(config.postprocess or self.extensions)
        self.kernels = KernelChoice(self.learner)

    def reads(self, setting: str) -> bool:
        """Whether a sweep over it could change anything. A user's loss may read any number."""
        unused = self.model.unused_settings() | self.learner.unused_settings()
        is_for_objectives = setting in ("kl_coef", "kl_target")
        return setting not in unused or (is_for_objectives and self._has_own_loss)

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
        return {
            agent: jax.tree.map(lambda x, i=i: x[i::count], rows)
            for i, agent in enumerate(self.agents)
        }

    def repeat(self, by_env: PyTree) -> PyTree:
        """[envs, ...] to [envs × agents, ...]."""
        return self.to_rows(dict.fromkeys(self.agents, by_env))

    def _spaces(self, envs: VectorEnv) -> Spaces:
        model, agent = self.model, self.agents[0]
        declared = envs.env.observation_space, envs.env.action_space

        def examples(params: PyTree) -> tuple[jax.Array, ...]:
            inputs, first = spaces.zeros(model.spaces, (1, 1)), jnp.ones((1, 1), bool)
            outputs = model.apply(params, model.blank_carry(1), inputs, first)
            action = model.actions.as_vectors(spaces.zeros(model.actions.tree))
            return model.flatten_obs(inputs.actor), action, outputs.features

        observation, action = (x[agent] if envs.is_multi_agent else x for x in declared)
        info = {name: x.shape for name, x in of_agent(envs.info_types, agent).items()}
        widths = (x.shape[-1] for x in jax.eval_shape(examples, model.param_shapes))
        return Spaces(self.name, observation, action, info, *widths)


def each_policy(
    learners: Mapping[str, Learner], function: Callable[..., Any], *by_policy: Any
) -> Any:
    """The one loop over policies. Each argument is a dict by policy, or in the policies' order.

    The result is a dict by policy, or where `function` returns a plain tuple, a tuple of such.
    """
    results = {
        name: function(learner, *(x[name if isinstance(x, dict) else i] for x in by_policy))
        for i, (name, learner) in enumerate(learners.items())
    }
    if any(type(result) is not tuple for result in results.values()):
        return results
    columns = zip(*results.values(), strict=True)
    return tuple(dict(zip(results, column, strict=True)) for column in columns)


def form_groups(envs: VectorEnv, config: Config) -> dict[str, PolicyGroup]:
    """The groups by policy name, in the order of their first agents."""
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
    return {
        name: PolicyGroup(name, tuple(agents), envs, config) for name, agents in followers.items()
    }

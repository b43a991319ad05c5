"""Starting from a given policy, as after behaviour cloning."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments.spaces import named_parts
from purejaxppo.ppo.normalisers import Moments, start_obs_stats
from purejaxppo.ppo.state import TrainState
from purejaxppo.trainer.policy import JointPolicy, Policy
from purejaxppo.trainer.policy_groups import PolicyGroup

# What changes how weights act, and shows in none of their shapes.
_UNSEEN = ("activation", "distribution", "scaling")


def started_from(state: TrainState, given: Any, groups: Mapping[str, PolicyGroup]) -> TrainState:
    learners = {}
    for name, own in state.learners.items():
        weights = starting_weights(given, groups[name])
        learners[name] = own.replace(**weights | {"params": own.params | weights["params"]})
    return state.replace(learners=learners)


def starting_weights(given: Any, group: PolicyGroup) -> dict[str, PyTree]:
    """The group's `params` and `obs_stats`. A lone `Policy` can start every policy."""
    if not isinstance(given, Policy | JointPolicy):
        raise UsageError(
            f"The policy to start from must be a pj.Policy, not a {type(given).__name__}. To give "
            "weights, use ppo.policy(state).replace(params=...)."
        )
    policy, model = given if isinstance(given, Policy) else given[group.name], group.model
    obs_stats = jax.eval_shape(
        lambda: start_obs_stats(model.spaces, model.normalised_parts(), model.config.scaling)
    )
    ours, theirs = (
        {
            name: jnp.shape(x)
            for name, x in named_parts({"params": params, "obs_stats": stats}).items()
        }
        | {name: getattr(owner.config, name) for name in _UNSEEN}
        | {"the action space": owner.actions.tree}
        for params, stats, owner in (
            (model.param_shapes, obs_stats, model),
            (policy.params, policy.obs_stats, policy._model),
        )
    )
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise UsageError(
                f"The policy to start from needs the same network, but {name} is "
                f"{theirs.get(name, 'absent')} in it, and {ours.get(name, 'absent')} here."
            )
    obs_stats = jax.tree.map(
        Moments.frozen_if_empty, policy.obs_stats, is_leaf=lambda x: isinstance(x, Moments)
    )
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), dict(policy.params))
    if not group.config.normalize_reward and "critic_head" in params:
        params["critic_head"] = jax.tree.map(
            lambda x: x * policy.reward_scale, params["critic_head"]
        )
    return {"params": params, "obs_stats": obs_stats}

"""An observation, divided into what the actor, the critic and the action distribution read."""

from typing import NamedTuple

import jax

from purejaxppo.config import PyTree
from purejaxppo.environments import spaces


class Inputs(NamedTuple):
    """An observation, sorted by who may see what. It can also hold the parts' spaces."""

    actor: PyTree  # the critic sees it too
    critic: PyTree  # for the critic alone, or None
    mask: PyTree  # for the action distribution, or None


def sort_inputs(obs: PyTree, joint_obs: PyTree = None) -> Inputs:
    """Take the parts `critic` and `action_mask` out of an observation, or out of its space.

    Args:
        obs: One agent's observation.
        joint_obs: For a central critic, the observations of all agents, by name.
    """
    critic = {}
    if joint_obs is not None:
        critic["agents"] = {agent: sort_inputs(seen).actor for agent, seen in joint_obs.items()}
    if not isinstance(obs, dict):
        return Inputs(actor=obs, critic=critic or None, mask=None)

    actor = dict(obs)
    if spaces.CRITIC_KEY in actor:
        critic[spaces.CRITIC_KEY] = actor.pop(spaces.CRITIC_KEY)
    mask = actor.pop(spaces.MASK_KEY, None)
    if mask is not None and list(actor) == [spaces.BARE_KEY]:
        # The Dict only served to put a mask beside one array, so the actor gets that array.
        return Inputs(actor=actor[spaces.BARE_KEY], critic=critic or None, mask=mask)
    return Inputs(actor=actor, critic=critic or None, mask=mask)


def leading_shape(space: PyTree, values: PyTree) -> tuple[int, ...]:
    """The axes that `values` have before those of their space, such as [steps, rows]."""
    part = jax.tree.leaves(space)[0]
    array = jax.tree.leaves(values)[0]
    return array.shape[: array.ndim - len(part.shape)]

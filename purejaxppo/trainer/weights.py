"""Starting from trained weights, whether a `Policy` or a stored run holds them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import PyTree, UsageError, settings_of
from purejaxppo.config.references import code_name
from purejaxppo.config.settings import plain
from purejaxppo.core.normalisers import Moments, reward_scale, start_obs_stats
from purejaxppo.environments.spaces import named_parts
from purejaxppo.trainer.layouts import Layout, differences, layout_of
from purejaxppo.trainer.policy import POLICY_PARTS, JointPolicy, Policy
from purejaxppo.trainer.teams import Team


class Weights(NamedTuple):
    """One policy's, with what they mean."""

    arrays: dict[str, Any]  # by their paths in `POLICY_PARTS`
    layout: Layout | None  # where it is known
    settings: Mapping[str, Any]
    source: str  # for messages


def weights_of(given: Any, name: str) -> Weights:
    """A lone `Policy` can start every policy."""
    if not isinstance(given, Policy | JointPolicy):
        raise UsageError(
            f"The policy to start from must be a pj.Policy, not a {type(given).__name__}. To give "
            "weights, use ppo.policy(state).replace(params=...)."
        )
    policy = given if isinstance(given, Policy) else given[name]
    arrays = named_parts({part: getattr(policy, part) for part in POLICY_PARTS})
    return Weights(arrays, layout_of(policy.model), vars(policy.model.config), "the given policy")


def fitted(weights: Weights, team: Team) -> dict[str, PyTree]:
    """The arrays, checked against the team's network, and changed into its units."""

    def misfit(name: str, theirs: object, ours: object) -> UsageError:
        return UsageError(
            f"Starting from {weights.source} needs the same networks, reading the same spaces, but "
            f"{name} is {str(theirs)[:200]} there, and {str(ours)[:200]} here. Use its settings, "
            "or choose with init_policies."
        )

    model, layout = team.model, layout_of(team.model)
    blank = jax.eval_shape(lambda: (start_obs_stats(model), Moments.start()))
    like = named_parts(dict(zip(POLICY_PARTS, (model.param_shapes, *blank), strict=True)))
    ours, theirs = (
        {n: x.shape for n, x in own.items() if x.size} for own in (like, weights.arrays)
    )
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise misfit(name, theirs.get(name, "absent"), ours.get(name, "absent"))
    for name, each in settings_of(team.config.algorithm).items():
        if not each.changes_meaning:
            continue
        was, now = plain(weights.settings.get(name, each.default)), plain(vars(team.config)[name])
        if code_name(was) != code_name(now):
            raise misfit(name, was, now)

    arrays = {name: weights.arrays[name].astype(like[name].dtype) for name in ours}
    changes = list(differences(weights.layout or layout, layout))
    for part, was, now in changes:
        are_bounds = all(isinstance(x, dict) and "centre" in x for x in (was, now))
        is_linear = "params.actor_head.bias" in arrays and model.actions.is_plain
        if not (are_bounds and is_linear and len(was["centre"]) == len(now["centre"])):
            raise misfit(part, was, now)
    if changes and weights.layout:
        arrays |= _with_action_bounds(arrays, weights.layout, layout)
    if not team.config.normalize_reward:
        arrays |= _in_raw_rewards(arrays, team)
    for name, count in arrays.items():
        # Weights that were fitted to inputs as they came need them so: no rollout moves this count.
        if name.startswith("obs_stats.") and name.endswith(".count"):
            arrays[name] = count + (count.sum() == 0) * np.array([2**30, 0], np.int32)
    return arrays


def _with_action_bounds(arrays: dict[str, Any], old: Layout, new: Layout) -> dict[str, Any]:
    """The head's outputs and the deviation are in half-widths of the Box, from its centre."""
    factors, shifts, is_box = [], [], []
    for was, now in zip(old["action"].values(), new["action"].values(), strict=True):
        if "centre" in now:
            factors += [*np.divide(was["half_width"], now["half_width"])]
            shifts += [*np.subtract(was["centre"], now["centre"]) / now["half_width"]]
            is_box += [True] * len(now["centre"])
        else:
            choices = sum(now["last"]) - sum(now["first"]) + len(now["first"])
            factors += [1.0] * choices
            shifts += [0.0] * choices
            is_box += [False] * choices
    factor, shift = np.array(factors, np.float32), np.array(shifts, np.float32)
    return {
        "params.actor_head.kernel": arrays["params.actor_head.kernel"] * factor,
        "params.actor_head.bias": arrays["params.actor_head.bias"] * factor + shift,
        "params.log_std": arrays["params.log_std"] + np.log(factor[is_box]),
    }


def _in_raw_rewards(arrays: dict[str, Any], team: Team) -> dict[str, Any]:
    """The heads that give values take over the scale that `normalize_reward` had found."""
    mean, var, count = (jnp.asarray(arrays[f"return_stats.{n}"]) for n in ("mean", "var", "count"))
    scale = reward_scale(Moments(mean, var, count, team.model.rules))
    heads = tuple(f"params.{name}_head." for name, x in team.model.heads.items() if x.is_value)
    scaled = {name: x * scale for name, x in arrays.items() if name.startswith(heads)}
    return scaled | named_parts({"return_stats": Moments.start()})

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
from purejaxppo.trainer import conversions
from purejaxppo.trainer.layouts import Layout, differences, layout_of
from purejaxppo.trainer.policy import POLICY_PARTS, JointPolicy, Policy
from purejaxppo.trainer.teams import Team


class Weights(NamedTuple):
    """One policy's, with what they mean."""

    arrays: dict[str, Any]  # by their paths in a `LearnerState`
    layout: Layout | None  # where it is known
    settings: Mapping[str, Any]
    source: str  # for messages
    is_own: bool = False  # the trainer that starts from them may have made them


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
    ours = {name: x.shape for name, x in like.items() if x.size}
    theirs = {
        name: x.shape
        for name, x in weights.arrays.items()
        if x.size and name.partition(".")[0] in POLICY_PARTS
    }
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
        is_as_long = are_bounds and len(was["centre"]) == len(now["centre"])
        if not (is_as_long and conversions.can_change_bounds(arrays, model)):
            raise misfit(part, was, now)
    has_deviation = model.actions.has_std and conversions.can_change_bounds(arrays, model)
    if has_deviation:
        old_std = weights.settings.get("initial_std", model.config.initial_std)
        arrays = conversions.with_same_std(arrays, model, old_std)
    if changes and weights.layout:
        arrays = conversions.with_action_bounds(arrays, model, weights.layout, layout)
    if _is_overruled("initial_std", weights, team):
        if has_deviation:
            arrays = conversions.with_initial_std(arrays, model)
        elif model.actions.has_std:
            raise UsageError(
                f"initial_std can't change the deviation of {weights.source}. Drop it."
            )
    if not team.config.normalize_reward:
        arrays |= _in_raw_rewards(arrays, team)
    for name, count in arrays.items():
        # Weights that were fitted to inputs as they came need them so: no rollout moves this count.
        if name.startswith("obs_stats.") and name.endswith(".count"):
            arrays[name] = count + (count.sum() == 0) * np.array([2**30, 0], np.int32)
    return arrays | _inherited(weights, team, is_in_same_units=not changes)


def _is_overruled(setting: str, weights: Weights, team: Team) -> bool:
    """Whether the user has given the first value of something that the weights would hand down."""
    if setting not in team.config.given:
        return False
    # A trainer's own policy has begun with that value already, and may have been cloned since.
    return not (weights.is_own and weights.settings.get(setting) == getattr(team.config, setting))


def _inherited(weights: Weights, team: Team, is_in_same_units: bool) -> dict[str, Any]:
    """What the algorithm takes over of its own state, from a run that has that state."""
    shapes = named_parts({"algorithm": team.algorithm_shapes}) if team.inherits else {}
    scales_rewards = team.config.normalize_reward  # a run records it unless its algorithm fixes it
    same_rewards = weights.settings.get("normalize_reward", scales_rewards) == scales_rewards
    found: dict[str, Any] = {}
    for prefix, setting in team.inherits.items():
        if setting is not None and _is_overruled(setting, weights, team):
            continue
        own = {n: x for n, x in shapes.items() if f"{n}.".startswith(f"algorithm.{prefix}.")}
        fits = all(np.shape(weights.arrays.get(n, [])) == x.shape for n, x in own.items())
        # A network of its own reads actions and gives values, in the units that it learned in.
        is_number = all(x.shape == () for x in own.values())
        if fits and (is_number or (is_in_same_units and same_rewards)):
            found |= {name: weights.arrays[name] for name in own}
    return found


def _in_raw_rewards(arrays: dict[str, Any], team: Team) -> dict[str, Any]:
    """The heads that give values take over the scale that `normalize_reward` had found."""
    mean, var, count = (jnp.asarray(arrays[f"return_stats.{n}"]) for n in ("mean", "var", "count"))
    scale = reward_scale(Moments(mean, var, count, team.model.rules))
    heads = tuple(f"params.{name}_head." for name, x in team.model.heads.items() if x.is_value)
    scaled = {name: x * scale for name, x in arrays.items() if name.startswith(heads)}
    return scaled | named_parts({"return_stats": Moments.start()})

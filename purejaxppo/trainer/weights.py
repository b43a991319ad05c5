"""Starting from trained weights, whether a `Policy` or a stored run holds them.

A `Team` holds what is fixed about one policy, such as its network and its settings. A *layout*
records what each of a network's inputs and outputs stands for, such as an action's bounds.
"""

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
from purejaxppo.networks import Model
from purejaxppo.trainer import conversions
from purejaxppo.trainer.layouts import Layout, differences, layout_of
from purejaxppo.trainer.policy import POLICY_PARTS, JointPolicy, Policy
from purejaxppo.trainer.teams import Team

# As the count [high, low] of a normaliser, this is so large that no rollout moves its statistics.
_FROZEN_COUNT = np.array([2**30, 0], np.int32)


class Weights(NamedTuple):
    """One policy's trained arrays, with what is needed to tell whether they fit another network."""

    arrays: dict[str, Any]  # by their paths in a `LearnerState`
    layout: Layout | None  # None if the run is too old to have recorded it
    settings: Mapping[str, Any]  # those that it was trained with
    source: str  # where it came from, for messages
    is_own: bool = False  # whether the trainer that starts from them may have made them itself


def weights_of(given: Any, name: str) -> Weights:
    """The weights for the policy `name`, from a `JointPolicy`, or from a `Policy` for all."""
    if not isinstance(given, Policy | JointPolicy):
        raise UsageError(
            f"The policy to start from must be a pj.Policy, not a {type(given).__name__}. To give "
            "weights, use ppo.policy(state).replace(params=...)."
        )
    policy = given if isinstance(given, Policy) else given[name]
    arrays = named_parts({part: getattr(policy, part) for part in POLICY_PARTS})
    return Weights(arrays, layout_of(policy.model), vars(policy.model.config), "the given policy")


def converted_to_fit(weights: Weights, team: Team) -> dict[str, PyTree]:
    """Check that `weights` fit the team's network, and convert them to its units.

    Returns:
        The arrays to put into the team's first `LearnerState`, by their paths in it.
    """
    model = team.model
    arrays = _checked_arrays(weights, model)
    _check_settings(weights, team)
    layout = layout_of(model)
    has_other_bounds = _check_layout(weights, layout, conversions.can_change_bounds(arrays, model))

    can_change_std = model.actions.has_std and conversions.can_change_bounds(arrays, model)
    if can_change_std:
        old_std = weights.settings.get("initial_std", model.config.initial_std)
        arrays = conversions.with_same_std(arrays, model, old_std)
    if has_other_bounds and weights.layout:
        arrays = conversions.with_action_bounds(arrays, model, weights.layout, layout)
    if model.actions.has_std and _is_overridden("initial_std", weights, team):
        if not can_change_std:
            raise UsageError(
                f"initial_std can't change the deviation of {weights.source}. Drop it."
            )
        arrays = conversions.with_initial_std(arrays, model)

    if not team.config.normalize_reward:
        arrays |= _in_raw_rewards(arrays, team)
    # A normaliser that has seen nothing means that the weights were fitted to raw inputs, so it
    # must stay as it is. The count may be traced, which is why this is a product and no `if`.
    for name, count in arrays.items():
        if name.startswith("obs_stats.") and name.endswith(".count"):
            arrays[name] = count + (count.sum() == 0) * _FROZEN_COUNT
    return arrays | _inherited(weights, team, has_same_actions=not has_other_bounds)


def _mismatch_error(weights: Weights, name: str, theirs: object, ours: object) -> UsageError:
    return UsageError(
        f"Starting from {weights.source} needs the same networks, reading the same spaces, but "
        f"{name} is {str(theirs)[:200]} there, and {str(ours)[:200]} here. Use its settings, "
        "or choose with init_policies."
    )


def _checked_arrays(weights: Weights, model: Model) -> dict[str, Any]:
    """The arrays of the network and its normalisers, if they have the shapes that `model` needs."""
    obs_stats, return_stats = jax.eval_shape(lambda: (start_obs_stats(model), Moments.start()))
    parts = {"params": model.param_shapes, "obs_stats": obs_stats, "return_stats": return_stats}
    needed = {name: like for name, like in named_parts(parts).items() if like.size > 0}
    their_shapes = {}
    for name, array in weights.arrays.items():
        if array.size > 0 and name.partition(".")[0] in POLICY_PARTS:
            their_shapes[name] = array.shape

    for name in sorted(needed.keys() | their_shapes.keys()):
        theirs = their_shapes.get(name, "absent")
        ours = needed[name].shape if name in needed else "absent"
        if theirs != ours:
            raise _mismatch_error(weights, name, theirs, ours)
    return {name: weights.arrays[name].astype(like.dtype) for name, like in needed.items()}


def _check_settings(weights: Weights, team: Team) -> None:
    """Refuse a changed setting that gives the same shapes another meaning, such as `activation`."""
    for name, setting in settings_of(team.config.algorithm).items():
        if not setting.changes_meaning:
            continue
        theirs = plain(weights.settings.get(name, setting.default))
        ours = plain(vars(team.config)[name])
        if code_name(theirs) != code_name(ours):
            raise _mismatch_error(weights, name, theirs, ours)


def _check_layout(weights: Weights, layout: Layout, can_change_bounds: bool) -> bool:
    """Whether a Box of actions has other bounds in `layout` than `weights` were trained with.

    Any other difference is refused, and so is that one unless `can_change_bounds`.
    """
    has_other_bounds = False
    for part, theirs, ours in differences(weights.layout or layout, layout):
        are_boxes = _is_box(theirs) and _is_box(ours)
        if not (are_boxes and len(theirs["centre"]) == len(ours["centre"]) and can_change_bounds):
            raise _mismatch_error(weights, part, theirs, ours)
        has_other_bounds = True
    return has_other_bounds


def _is_box(layout_entry: Any) -> bool:
    return isinstance(layout_entry, dict) and "centre" in layout_entry


def _is_overridden(setting: str, weights: Weights, team: Team) -> bool:
    """Whether the user has set an initial value, as `initial_std` is, to replace a learned one."""
    if setting not in team.config.given:
        return False
    # A trainer's own policy has begun with that value already, and may have been cloned since.
    return not (weights.is_own and weights.settings.get(setting) == getattr(team.config, setting))


def _inherited(weights: Weights, team: Team, has_same_actions: bool) -> dict[str, Any]:
    """What the algorithm copies of its own state from `weights`, such as SAC's critics."""
    if not team.inherits:
        return {}
    shapes = named_parts({"algorithm": team.algorithm_shapes})
    scales_rewards = team.config.normalize_reward
    # A run has no record of `normalize_reward` if its algorithm doesn't let the user choose it.
    has_same_rewards = weights.settings.get("normalize_reward", scales_rewards) == scales_rewards

    inherited = {}
    for part, setting in team.inherits.items():
        if setting is not None and _is_overridden(setting, weights, team):
            continue
        names = [name for name in shapes if f"{name}.".startswith(f"algorithm.{part}.")]
        if any(np.shape(weights.arrays.get(name, [])) != shapes[name].shape for name in names):
            continue
        # A network reads actions and gives values, so it needs the units that it learned in.
        is_network = any(shapes[name].shape != () for name in names)
        if is_network and not (has_same_actions and has_same_rewards):
            continue
        for name in names:
            inherited[name] = weights.arrays[name]
    return inherited


def _in_raw_rewards(arrays: dict[str, Any], team: Team) -> dict[str, Any]:
    """For a run without `normalize_reward`: multiply the value heads by the rewards' scale."""
    return_stats = Moments(
        mean=jnp.asarray(arrays["return_stats.mean"]),
        var=jnp.asarray(arrays["return_stats.var"]),
        count=jnp.asarray(arrays["return_stats.count"]),
        rules=team.model.rules,
    )
    scale = reward_scale(return_stats)
    heads = team.model.heads
    prefixes = tuple(f"params.{name}_head." for name, head in heads.items() if head.is_value)
    scaled = {name: array * scale for name, array in arrays.items() if name.startswith(prefixes)}
    return scaled | named_parts({"return_stats": Moments.start()})

"""From a policy's description and arrays to a `Policy`, with no environment."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from purejaxppo.config import UsageError, local_path, settings, unknown_name
from purejaxppo.core.normalisers import Moments, start_obs_stats
from purejaxppo.environments.params import with_parts
from purejaxppo.environments.spaces import named_parts
from purejaxppo.networks import Model
from purejaxppo.trainer.policy import JointPolicy, Policy
from purejaxppo.trainer.policy_description import build_model
from purejaxppo.trainer.policy_file import StoredPolicy, read_policy


def load_policy(
    path: str | os.PathLike[str],
    *,
    policies: Mapping[str, Mapping[str, Any]] | None = None,
    use_edits: bool = False,
    **code: Any,
) -> Policy | JointPolicy:
    """Read a file that `policy.save` has written. It needs no environment, and executes no code.

    Example:
        ```python
        run.policy("best").save("policy.npz")
        policy = pj.load_policy("policy.npz")
        ```

    Args:
        path: The file.
        policies: With several policies, the `code` of single ones, by their names.
        use_edits: Take code that differs from what the policy was trained with.
        **code: Each of `algorithm`, `network`, `encoder`, `memory`, `activation` and
            `distribution` that was your own, as you gave it for training: `network=MyNetwork`.

    Returns:
        A `Policy`, or with several agents a `JointPolicy`, which acts as the saved one did.

    Raises:
        UsageError: The file holds no policy, or its code is missing or has changed.
    """
    stored = read_policy(local_path(path))
    needed = stored.own_code()
    policies = policies or {}
    for name in policies:
        if name not in needed:
            raise unknown_name("policy in policies:", name, needed)
    for setting in code:
        if not any(setting in of_policy for of_policy in needed.values()):
            raise UsageError(f"{path} has no {setting} of your own. Leave {setting} out.")
    code_by_policy = {name: {**code, **policies.get(name, {})} for name in needed}
    return build_policies(stored, code_by_policy, settings.switch("use_edits", use_edits))


def build_policies(
    stored: StoredPolicy, code: Mapping[str, Mapping[str, Any]], use_edits: bool = False
) -> Policy | JointPolicy:
    """Build each policy's network from its description, and give it its arrays.

    Args:
        stored: What a file or a run holds.
        code: By policy, a value for each of the settings in `stored.own_code()`.
        use_edits: Take code that differs from what the policy was trained with.
    """
    policies = {}
    for name, described in stored.networks.items():
        model = build_model(described, code.get(name, {}), use_edits)
        parts = _policy_parts(model, stored.arrays[name])
        if not described["scales_rewards"]:
            parts["return_stats"] = Moments.start()
        policies[name] = Policy(**parts, model=model, agents=tuple(described["agents"]))
    if stored.is_joint:
        return JointPolicy(policies)
    [policy] = policies.values()
    return policy


def _policy_parts(model: Model, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """A `Policy`'s weights and normalisers, from `arrays` that are named by their paths in it."""
    obs_stats, return_stats = jax.eval_shape(
        lambda: (start_obs_stats(model), Moments.start(rules=model.rules))
    )
    shapes = {"params": model.param_shapes, "obs_stats": obs_stats, "return_stats": return_stats}
    values = {}
    for name, like in named_parts(shapes).items():
        array = arrays.get(name) if like.size > 0 else np.zeros(like.shape)
        if array is None or array.shape != like.shape:
            raise UsageError(
                f"The weights don't fit the code as it is now: {name} needs shape {like.shape}, "
                f"but has {getattr(array, 'shape', None)}. Restore the network that was trained."
            )
        values[name] = jax.device_put(array.astype(like.dtype))
    return with_parts(shapes, values)

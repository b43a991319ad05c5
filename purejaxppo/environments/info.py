"""`TimeStep.info`: the numbers that an environment reports besides its reward.

`conform` turns it into a flat dict, whose values are arrays or dicts of arrays by agent.
If one step of the policy is several of the simulator, `NAME` is the value at the last of them,
and `NAME/sum` is the total over them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments.spaces import as_array

Info = dict[str, PyTree]


def conform(info: Any, agents: Sequence[str], prefix: str = "") -> Info:
    """Check `info` and flatten it. An entry of a nested dict gets a name such as `reward/height`.

    A nested dict whose keys are the `agents` stays a dict.
    """
    if not (isinstance(info, Mapping) and all(isinstance(name, str) for name in info)):
        raise UsageError(f"step's info must be a dict from names to numbers, not {info!r}.")
    checked: Info = {}
    for key, value in info.items():
        name = prefix + key
        path = f"step's info[{name!r}]"
        if not isinstance(value, Mapping):
            checked[name] = as_array(value, path)
        elif agents and set(value) == set(agents):
            checked[name] = {agent: as_array(value[agent], path) for agent in agents}
        else:
            checked |= conform(value, agents, f"{name}/")
    return checked


def scalars(info: Info, leading: int = 1) -> Info:
    """The entries that are logged: those that are one number for each environment.

    Args:
        info: As `conform` gives it.
        leading: How many batch axes its arrays have.
    """
    logged = {}
    for name, value in info.items():
        is_scalar = all(len(leaf.shape) == leading for leaf in jax.tree.leaves(value))
        is_sum_of_another = name.endswith("/sum") and name.removesuffix("/sum") in info
        if is_scalar and not is_sum_of_another:
            logged[name] = value
    return logged


def additions_to_sums(info: Info) -> Info:
    """For each logged entry, what this step adds to its sum over the episode. NaN or inf adds 0."""
    totals = {name: info.get(f"{name}/sum", value) for name, value in scalars(info).items()}
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0).astype(jnp.float32), totals)


def of_agent(info: Info, agent: str) -> dict[str, jax.Array]:
    """The entries as one agent sees them: its own value, or the one that all agents share."""
    entries = {}
    for name, value in info.items():
        entries[name] = value[agent] if isinstance(value, dict) else value
    return entries


def metric_names(logged: Info) -> list[str]:
    """The two metrics of each logged entry: its last value, and its sum over the episode."""
    names = []
    for name in sorted(logged):
        names += [f"info/{name}", f"info/{name}/sum"]
    return names

"""The environment's own numbers: `TimeStep.info`.

In its checked form, `info` maps flat names to arrays, or to dicts of arrays by agent.
Where one step is several of a simulator's, `NAME/sum` beside `NAME` is their total.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments.spaces import as_array

Info = dict[str, PyTree]


def conform(info: Any, agents: Sequence[str], prefix: str = "") -> Info:
    """The checked form. Tables within tables get names such as `reward/height`."""
    if not (isinstance(info, Mapping) and all(isinstance(name, str) for name in info)):
        raise UsageError(f"step's info must be a dict from names to numbers, not {info!r}.")
    checked: Info = {}
    for key, value in info.items():
        name, path = prefix + key, f"step's info[{prefix + key!r}]"
        if not isinstance(value, Mapping):
            checked[name] = as_array(value, path)
        elif agents and set(value) == set(agents):
            checked[name] = {agent: as_array(value[agent], path) for agent in agents}
        else:
            checked |= conform(value, agents, f"{name}/")
    return checked


def scalars(info: Info, leading: int = 1) -> Info:
    """The entries that are logged: those with one number behind the `leading` axes."""
    return {
        name: value
        for name, value in info.items()
        if all(len(x.shape) == leading for x in jax.tree.leaves(value))
        and not (name.endswith("/sum") and name.removesuffix("/sum") in info)
    }


def additions(info: Info) -> Info:
    """What a step adds to each logged entry's sum. A number that isn't finite adds nothing."""
    totals = {name: info.get(f"{name}/sum", x) for name, x in scalars(info).items()}
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0).astype(jnp.float32), totals)


def of_agent(info: Info, agent: str) -> dict[str, jax.Array]:
    return {name: x[agent] if isinstance(x, dict) else x for name, x in info.items()}


def metric_names(logged: Info) -> list[str]:
    return [f"info/{name}{suffix}" for name in sorted(logged) for suffix in ("", "/sum")]

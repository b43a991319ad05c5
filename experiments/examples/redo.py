"""ReDo, which recycles dormant units (Sokar et al. 2023, arXiv:2302.12902), through `on_update`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import purejaxppo as pj
from purejaxppo.extensions import Context, Spaces


class ReDo:
    """For the actor's dense ReLU layers, on a vector of observations and without LayerNorm.

    A unit is dormant if its mean activation is at most `extra.redo_threshold` (0.1) times its
    layer's. It gets new incoming weights and outgoing ones of 0, and Adam forgets both.
    """

    def __init__(self, every: int = 10, samples: int = 256) -> None:
        self.every, self.samples = every, samples

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        return {"count": 0, "inputs": jnp.zeros((self.samples, spaces.obs_size))}

    def on_rollout(self, state: Any, rollout: pj.Rollout, context: Context) -> tuple[Any, ...]:
        inputs = context.flatten_obs(rollout.obs).reshape(rollout.valid.size, -1)
        inputs = jax.random.choice(context.key, inputs, (self.samples,))
        return {"count": state["count"] + 1, "inputs": inputs}, rollout, {}

    def on_update(self, state: Any, params: Any, opt_state: Any, context: Context) -> Any:
        layers = sorted(name for name in params if name.removeprefix("actor_").isdecimal())
        head = next(name for name in params if name.endswith("_head") and "critic" not in name)
        keys, is_due = jax.random.split(context.key, len(layers)), state["count"] % self.every == 0
        x, dormant = state["inputs"], []
        for name in layers:
            x = jax.nn.relu(x @ params[name]["kernel"] + params[name]["bias"][None])
            dormant.append(x.mean(0) <= context.hyper.extra.get("redo_threshold", 0.1) * x.mean())

        def cleared(tree: Any, fresh: list[Any]) -> Any:
            tree = jax.tree.map(lambda x: x, tree)
            for name, units, kernel in zip(layers, dormant, fresh, strict=True):
                tree[name]["kernel"] = jnp.where(is_due & units[None], kernel, tree[name]["kernel"])
                tree[name]["bias"] = jnp.where(is_due & units, 0.0, tree[name]["bias"])
            for name, units in zip([*layers[1:], head], dormant, strict=True):
                tree[name]["kernel"] = jnp.where(is_due & units[:, None], 0.0, tree[name]["kernel"])
            return tree

        draw = jax.nn.initializers.he_normal()
        fresh = [
            draw(key, params[name]["kernel"].shape) for name, key in zip(layers, keys, strict=True)
        ]
        moments = {
            name: cleared(optax.tree.get(opt_state, name), [0.0] * len(layers))
            for name in ("mu", "nu")
        }
        metrics = {"redo/dormant_share": jnp.concatenate(dormant).mean()}
        return state, cleared(params, fresh), optax.tree.set(opt_state, **moments), metrics

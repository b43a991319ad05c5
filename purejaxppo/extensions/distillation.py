"""Kickstarting from a teacher (Schmitt et al. 2018, arXiv:1803.03835)."""

import os
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Minibatch, Outputs, Spaces


class Distillation:
    """Adds the cross-entropy from a teacher's actions to the student's, on the student's states.

    `extra.distillation_coef` is its weight, which is usually scheduled down to 0. It is
    estimated from an action that the teacher samples, so the two may differ in any way.

    Args:
        teacher: A run's folder, a policy's file, or a `Policy`, for the same spaces.
        member: The run's member to learn from.
    """

    EXTRA: ClassVar = {
        "distillation_coef": core.hyperparameter(
            1.0, core.non_negative, "Weight of the cross-entropy."
        ),
    }

    def __init__(self, teacher: Any, member: int | str = "best") -> None:
        self.teacher = teacher
        if isinstance(teacher, str | os.PathLike):
            is_file = Path(teacher).expanduser().is_file()
            self.teacher = pj.load_policy(teacher) if is_file else pj.load(teacher).policy(member)

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        teacher = (
            self.teacher if isinstance(self.teacher, pj.Policy) else self.teacher[spaces.policy]
        )
        action, carry = jax.eval_shape(teacher.act, spaces.observation.sample())
        own = spaces.action.sample()
        if jax.tree.map(jnp.shape, action) != jax.tree.map(jnp.shape, own):
            raise pj.UsageError(f"the teacher doesn't act in {spaces.action}.")
        return {"teacher": teacher, "rows": jax.tree.map(jnp.zeros_like, carry)}

    def on_rollout(self, state: Any, rollout: pj.Rollout, context: Context) -> tuple[Any, ...]:
        def advise(carry: Any, obs: Any, first: jax.Array, key: jax.Array) -> tuple[Any, Any]:
            carry = jax.tree.map(lambda x: jnp.where(first, jnp.zeros_like(x), x), carry)
            return state["teacher"].act(obs, carry, key)[::-1]

        keys = jax.random.split(context.key, rollout.first.shape)
        steps = context.newest_obs(rollout.obs), rollout.first, keys
        carry, actions = jax.lax.scan(lambda c, x: jax.vmap(advise)(c, *x), state["rows"], steps)
        return state | {"rows": carry}, rollout.replace(extra={"teacher": actions}), {}

    def loss(
        self, state: Any, outputs: Outputs, minibatch: Minibatch, context: Context
    ) -> tuple[Any, ...]:
        cross_entropy = -outputs.distribution.log_prob(minibatch.extra["teacher"])
        weight = context.hyper.extra["distillation_coef"]
        return weight * cross_entropy, {"distillation/cross_entropy": cross_entropy}

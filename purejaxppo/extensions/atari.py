"""Reward clipping and episodic lives, as DQN (Mnih et al. 2015) and PPO use them on Atari games."""

from typing import Any

import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Spaces


class Atari:
    """Learns from the sign of each reward, and as if a lost life ended the episode.

    The games go on, so the logged returns are still the scores of whole games.

    Args:
        end_at_lives: Whether a fall of `info["lives"]` counts as termination.
    """

    def __init__(self, end_at_lives: bool = True) -> None:
        self.end_at_lives = core.switch("end_at_lives", end_at_lives)

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        if self.end_at_lives and spaces.info.get("lives") != ():
            raise pj.UsageError(f"it needs a scalar info['lives'], but info has {spaces.info}.")
        return {"rows": jnp.zeros(())}  # the lives that the last rollout ended with

    def on_rollout(self, state: Any, rollout: pj.Rollout, context: Context) -> tuple[Any, ...]:
        """Replace each reward by its sign, and mark each lost life as a termination."""
        rollout = rollout.replace(reward=jnp.sign(rollout.reward))
        if not self.end_at_lives:
            return state, rollout, {}
        lives = rollout.info["lives"].astype(jnp.float32)
        lives_before = jnp.concatenate([state["rows"][None], lives[:-1]])
        lost_life = (lives < lives_before) & ~rollout.first
        rollout = rollout.replace(
            terminated=rollout.terminated | lost_life, truncated=rollout.truncated & ~lost_life
        )
        return {"rows": lives[-1]}, rollout, {}

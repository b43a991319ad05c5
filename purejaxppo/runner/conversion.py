"""One policy's stored arrays, rewritten so that it acts and values alike in another run's units."""

import numpy as np

from purejaxppo.ppo.normalisers import Moments, reward_scale
from purejaxppo.runner.layouts import Layout
from purejaxppo.runs.checkpoints import Arrays


def with_action_bounds(policy: Arrays, old: Layout, new: Layout) -> Arrays:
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
    return policy | {
        "params.actor_head.kernel": policy["params.actor_head.kernel"] * factor,
        "params.actor_head.bias": policy["params.actor_head.bias"] * factor + shift,
        "params.log_std": policy["params.log_std"] + np.log(factor[is_box]),
    }


def in_raw_rewards(policy: Arrays, rule: str) -> Arrays:
    """The critic's head takes over the scale that `normalize_reward` had found."""
    mean, var, count = (policy[f"return_stats.{name}"] for name in ("mean", "var", "count"))
    stats, blank = Moments(mean, var, count, rule), Moments.start()  # type: ignore[arg-type]
    scale = np.asarray(reward_scale(stats))
    head = {name: x * scale for name, x in policy.items() if name.startswith("params.critic_head.")}
    reset = {f"return_stats.{n}": np.asarray(getattr(blank, n)) for n in ("mean", "var", "count")}
    return policy | head | reset

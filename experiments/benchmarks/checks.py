"""Known answers on the default device: python -m experiments.benchmarks.checks"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import purejaxppo as pj
from experiments.benchmarks.hardware import RESULTS, record
from purejaxppo.experiment.plan import plan


def advantage_error() -> float:
    rewards, values, next_values = np.ones(3), np.array([2.0, 3, 4]), np.array([3.0, 10, 5])
    ends = np.zeros(3, bool), np.array([False, True, False])
    found, _ = pj.gae(rewards, values, next_values, *ends, gamma=0.9, gae_lambda=0.8)
    return float(np.abs(found - np.array([6.74, 7, 1.5])).max())


def kl_without_learning(env: str, **settings: Any) -> float:
    ppo = pj.PPO(env, pj.Config(total_steps=2048, **settings))
    _, metrics = jax.jit(ppo.train)(jax.random.key(0), pj.Hyper(lr=0))
    return float(np.abs(metrics["approx_kl"]).max())


def update_error_beside_a_cpu() -> float:
    """One step of plain gradient descent, relative to the step's own size."""
    config = pj.Config(epochs=1, minibatches=1, optimizer="sgd", rollout_steps=8)
    ppo, cpu = pj.PPO("Pendulum-v1", config), jax.devices("cpu")[0]
    state = ppo.init(jax.random.key(0), pj.Hyper(lr=1.0))
    before, here, there = (
        np.asarray(ravel_pytree(each.learners["agent"].params)[0])
        for each in (state, ppo.step(state)[0], ppo.step(jax.device_put(state, cpu))[0])
    )
    return float(np.linalg.norm(here - there) / np.linalg.norm(there - before))


def cartpole_shortfall(**settings: Any) -> float:
    [member] = plan("cartpole", settings).members
    ppo, keys = pj.PPO(member.env, member.config), jax.random.split(jax.random.key(0), 8)
    returns = jax.jit(jax.vmap(lambda key: ppo.evaluate(ppo.train(key, member.hyper)[0], key)))
    return float(500 - returns(keys).mean())


def share_that_differs_on_a_repeat() -> float:
    train = jax.jit(pj.PPO("CartPole-v1", pj.Config(total_steps=10_000)).train)
    first, second = (train(jax.random.key(0))[0].learners["agent"].params for _ in range(2))
    return float(np.mean(ravel_pytree(first)[0] != ravel_pytree(second)[0]))


# Each gives an error, and comes with the most that passes.
CHECKS: dict[str, tuple[Callable[[], float], float]] = {
    "advantages": (advantage_error, 1e-5),
    "update beside a CPU": (update_error_beside_a_cpu, 0.02),
    "ratio 1, recurrent": (partial(kl_without_learning, "Pendulum-v1", memory="gru"), 1e-6),
    "ratio 1, CNN": (partial(kl_without_learning, "Breakout-MinAtar"), 1e-6),
    "CartPole in float32": (partial(cartpole_shortfall, kernels="plain"), 25),
    "CartPole in bfloat16": (partial(cartpole_shortfall, compute_dtype="bfloat16"), 25),
    # A figure to know, and no fault: a GPU may sum in any order.
    "repeats bit for bit": (share_that_differs_on_a_repeat, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    given, failed = parser.parse_args(), []
    for name in given.only:
        check, most = CHECKS[name]
        error = check()
        record("checks", name, {"error": error, "most": most, "passed": error <= most}, given.out)
        print(f"{name}: {error:.3g}, and {most} is allowed", flush=True)
        failed += [] if error <= most else [name]
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()

"""A Gaussian's mean must be able to come back from beyond an action's bound."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import purejaxppo as pj
from purejaxppo.experiment.plan import plan_table
from purejaxppo.networks import ActionSpace
from purejaxppo.runs import migrate

INVENTORY = f"{Path(__file__).parents[2]}/envs/inventory.py:Inventory"
LOW, HIGH = np.float32([0, 0, -np.inf]), np.float32([200, np.inf, np.inf])
ACTIONS = ActionSpace({"choice": Discrete(2), "force": Box(LOW, HIGH)})


def test_the_distance_is_in_standard_deviations_and_only_real_bounds_count():
    outputs = jnp.array([[9, 9, -3.0, -2.0, -50], [9, 9, 1.5, 50.0, 50], [9, 9, 0.9, 0.0, 0]])
    distribution = ACTIONS.distribution(outputs, jnp.log(jnp.array([0.5, 2.0, 1.0])))
    np.testing.assert_allclose(distribution.distance_beyond_bounds(), [5, 1, 0], atol=1e-6)


def test_the_share_counts_elements_at_a_bound_or_beyond():
    force = jnp.array([[0.0, -1, -9], [200, 1, 9], [20, 1, 0]])
    share = ACTIONS.share_at_bounds({"choice": jnp.zeros(3, int), "force": force})
    np.testing.assert_allclose(share, [2 / 3, 1 / 3, 0], atol=1e-6)


@pytest.mark.known_answer
def test_a_policy_that_never_orders_comes_back():
    config = pj.Config(total_steps=300_000, hidden=(16,), initial_std=0.1)
    ppo, key = pj.PPO(INVENTORY, config), jax.random.key(0)
    policy = ppo.policy(ppo.init(key))
    head = policy.params["actor_head"] | {"bias": jnp.array([-2.0])}
    policy = policy.replace(params=policy.params | {"actor_head": head})

    state, metrics = ppo.train(key, pj.Hyper(lr=3e-3, bounds_coef=0), policy=policy)
    assert metrics["at_bound_share"][-1] > 0.95
    assert ppo.evaluate(state, key).mean() < -16_000
    state, metrics = ppo.train(key, pj.Hyper(lr=3e-3), policy=policy)
    assert metrics["at_bound_share"][-1] < 0.5
    assert ppo.evaluate(state, key).mean() > -10_000


@pytest.mark.parametrize(
    "algorithms", [{"algorithm": "ppo"}, {"sweep": {"algorithm": ["ppo", "sac"]}}]
)
def test_a_stored_run_keeps_the_loss_that_it_began_with(algorithms):
    stored = plan_table({"env": "Pendulum-v1"} | algorithms, {}).table()
    for name in ["bounds_coef", "std_warmup", "planned_steps"]:
        del stored.get("algorithms", {}).get("ppo", stored)[name]
    described = migrate.manifest({"format": 3, "experiment": stored})["experiment"]
    reopened = plan_table(migrate.with_stored_defaults(stored, described), {})
    assert reopened.members[0].hyper.bounds_coef == 0
    assert reopened.table() == described

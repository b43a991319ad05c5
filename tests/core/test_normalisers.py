import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import KEY, Clock, as_float64, small
from jax.sharding import Mesh, PartitionSpec

import purejaxppo as pj
from purejaxppo.core.normalisers import Moments, discounted_returns, normalise_obs
from purejaxppo.networks.model import Inputs


def seen(*batches):
    stats = Moments.start(np.shape(batches[0])[1:])
    for batch in batches:
        stats = stats.update(jnp.asarray(batch, jnp.float32), jnp.ones(len(batch), bool))
    return stats


def count(stats):
    high, low = stats.count.tolist()
    return high * 2**24 + low


def test_the_return_is_recorded_and_then_cleared():
    ended = jnp.array([[False], [False], [True], [False]])
    _, returns = discounted_returns(jnp.zeros(1), jnp.ones((4, 1)), ended, 0.5)
    np.testing.assert_allclose(returns[:, 0], [1, 1.5, 1.75, 1])


def test_returns_are_kept_by_environment_and_pooled():
    step = np.arange(1, 7)[:, None]
    rewards = jnp.tile(jnp.array([1.0, -4.0]), (6, 1))
    _, returns = discounted_returns(jnp.zeros(2), rewards, step % np.array([3, 2]) == 0, 0.5)
    assert seen(returns[:2].ravel(), returns[2:].ravel()).var == pytest.approx(10.842, abs=1e-3)


def test_each_member_accumulates_with_its_own_gamma():
    ppo = pj.PPO(Clock(), small(iterations=1, rollout_steps=3))
    state, _ = jax.vmap(lambda g: ppo.train(KEY, pj.Hyper(gamma=g)))(jnp.array([0.5, 0.9]))
    np.testing.assert_allclose(state.discounted_returns["agent"][:, 0], [1.75, 2.71], rtol=1e-6)


def test_float32_is_accurate_far_from_zero():
    assert seen([10000, 10001, 10002]).var == pytest.approx(0.6667, abs=1e-4)
    assert seen([10000], [10001], [10002]).var == pytest.approx(0.6667, abs=1e-3)


def test_a_constant_feature_becomes_zero():
    stats = seen(np.full((3000, 1), 10000.1))
    inputs = Inputs(jnp.array([10000.1]), None, None)
    assert normalise_obs(Inputs(stats, None, None), inputs).actor == 0


def test_a_large_count_still_grows():
    stats = Moments.start().replace(count=jnp.array([2**6, 0]))
    assert count(stats.update(jnp.ones(64), jnp.ones(64, bool))) == 2**30 + 64


def test_two_devices_hold_the_pooled_moments():
    def update(x):
        stats = Moments.start().update(x, jnp.ones(2, bool), ("envs",))
        return stats.mean[None], stats.var[None]

    mesh, split = Mesh(jax.devices()[:2], ("envs",)), PartitionSpec("envs")
    on_both = jax.shard_map(update, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    np.testing.assert_allclose(on_both(jnp.array([0.0, 2, 4, 6])), [[3, 3], [5, 5]])


@pytest.mark.parametrize("seed", range(3))
def test_any_split_into_batches_gives_numpys_moments(seed):
    rng = np.random.default_rng(seed)
    data = rng.normal(rng.normal(size=3) * 100, rng.random(3) * 10, (600, 3))
    stats = seen(*np.split(data, np.sort(rng.choice(np.arange(1, 600), 3, replace=False))))
    np.testing.assert_allclose(stats.mean, data.mean(0), rtol=1e-5)
    np.testing.assert_allclose(stats.var, data.var(0), rtol=1e-4)


def test_thousands_of_environments_pool_as_numpy_does():
    ppo = pj.PPO(Clock(max_steps=3, reward=2.0), small(num_envs=4096, rollout_steps=4))
    state, _ = ppo.train(KEY, pj.Hyper(gamma=0.5))
    stats = state.learners["agent"].return_stats
    assert count(stats) == 4096 * 8
    assert stats.var == pytest.approx(np.var([2, 3, 3.5, 2, 3, 3.5, 2, 3]), rel=1e-5)


def test_the_policy_and_the_evaluation_see_what_training_left_in_the_normaliser():
    class PaysTheAction(Clock):
        action_space = Box(-1.0, 1.0, ())

        def step(self, key, time, action, params):
            time, result = super().step(key, time, action, params)
            return time, result._replace(reward=action)

    ppo = pj.PPO(PaysTheAction(max_steps=4), small())
    state, _ = ppo.train(KEY, pj.Hyper(lr=0.03))
    w = as_float64(state.learners["agent"].params)
    seen = (np.arange(4.0)[:, None] - 1.5) / np.sqrt(1.25)
    hidden = np.tanh(seen @ w["actor_0.kernel"] + w["actor_0.bias"])
    expected = (hidden @ w["actor_head.kernel"] + w["actor_head.bias"])[:, 0].clip(-1, 1)
    actions, _ = jax.vmap(ppo.policy(state).act)(np.arange(4.0)[:, None])
    np.testing.assert_allclose(actions, expected, atol=1e-5)
    np.testing.assert_allclose(ppo.evaluate(state, KEY, episodes=2), expected.sum(), atol=1e-5)

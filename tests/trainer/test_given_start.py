"""Starting from given weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, NOISE, Noise, assert_same, assert_same_run, small, stop_at, tiny

import purejaxppo as pj

SEEN = np.random.default_rng(0).uniform(90, 110, (500, 3)).astype(np.float32)


def cloned(ppo):
    policy = ppo.policy(ppo.init(jax.random.key(7))).fit_normalizer(SEEN)
    return policy.replace(params=jax.tree.map(lambda x: x + 0.1, policy.params))


def test_training_begins_with_the_policy_and_its_normaliser():
    ppo = pj.PPO(Noise(), small(extensions=["rnd"]))
    policy = cloned(ppo)
    np.testing.assert_allclose(policy.obs_stats.actor.var, SEEN.var(0), 1e-3)
    assert_same(ppo.policy(ppo.init(KEY, policy=policy)).params, policy.params)
    assert_same(ppo.policy(ppo.init(KEY, policy=policy)).value(SEEN[0]), policy.value(SEEN[0]))
    for settings, message in [
        ({"hidden": [4]}, "actor_0.bias is"),
        ({"activation": "relu"}, "activation is tanh"),
    ]:
        with pytest.raises(pj.UsageError, match=message):
            jax.eval_shape(lambda s=settings: pj.PPO(Noise(), small(**s)).init(KEY, policy=policy))
    with pytest.raises(pj.UsageError, match=r"must be a pj\.Policy"):
        ppo.init(KEY, policy={"w": jnp.ones(1)})


def test_a_run_starts_from_a_policy_or_a_files_function_and_resumes_without_it(single_steps):
    policy = cloned(pj.PPO(Noise(), small()))
    from_file = pj.run(NOISE, init_from=f"{__file__}:cloned", lr=0, **tiny(10))
    assert_same(from_file.policy(2).params, policy.params)
    stopped = pj.run(NOISE, init_from=policy, lr=0, callback=stop_at(64), **tiny(10))
    assert_same_run(pj.resume(stopped.path), from_file)

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import KEY, Noise, as_float64, assert_same_run, final_state, rollout_of, stop_at
from numpy_algorithms import reppo_update

import purejaxppo as pj
from purejaxppo.algorithms import reppo as algorithm

LOW, HIGH = np.float32([-3, 0.5]), np.float32([1, 0.75])
SMALL = {"num_envs": 4, "rollout_steps": 8, "hidden": (4,), "bins": 7, "minibatches": 1}


def test_an_update_equals_numpys(monkeypatch):
    monkeypatch.setattr(
        "purejaxppo.core.minibatches.permutation", lambda key, n: jax.numpy.arange(n)
    )
    plain = {"normalize_obs": False, "optimizer": "sgd", "activation": "tanh", "epochs": 2}
    config = pj.Config(total_steps=64, **SMALL, **plain, initial_alpha=0.3, initial_beta=2.0)
    reppo = pj.REPPO(Noise(Box(-1.0, 4.0, (2,)), Box(LOW, HIGH)), config)
    hyper = pj.Hyper(lr=0.3, gamma=0.9, q_lambda=0.7, kl_limit=0.012, max_grad_norm=np.inf)
    state = reppo.init(KEY, hyper)
    learner, before = reppo.teams["agent"].learner, state.learners["agent"]
    critic = jax.tree.map(
        lambda x: x + 0.3 * np.sin(np.arange(x.size)).reshape(x.shape), before.algorithm.critic
    )
    before = before.replace(algorithm=before.algorithm._replace(critic=critic))
    rollout = rollout_of(reppo, state)
    assert rollout.terminated.any() and (rollout.truncated & ~rollout.terminated).any()
    after, _ = jax.jit(lambda x: algorithm.learn(learner, before, x, state.hyper, KEY))(rollout)

    target_key, update_key = jax.random.split(KEY)
    keys = [jax.random.split(jax.random.split(x)[1], 1)[0] for x in jax.random.split(update_key)]
    noises = [np.asarray(jax.random.normal(x, (8, 4, 2)), float) for x in (target_key, *keys)]
    data = {
        x: np.asarray(getattr(rollout, x)) for x in ("obs", "next_obs", "terminated", "truncated")
    }
    data |= {
        "reward": np.float64(rollout.reward),
        "action": 2 * (rollout.action - LOW) / (HIGH - LOW) - 1,
    }
    weights = as_float64(before.params), as_float64(critic), np.log([0.3, 2.0])
    actor, critic, log_weights, beyond = reppo_update(
        *weights, data, noises, 0.9, 0.7, 0.012, 0.3, 2
    )

    assert beyond[0] == 0 < beyond[1] < 1, "both branches of the actor's loss are in use"
    np.testing.assert_allclose(after.algorithm[1:3], log_weights, atol=1e-5)
    for found, wanted in (after.params, actor), (after.algorithm.critic, critic):
        for name, x in as_float64(found).items():
            np.testing.assert_allclose(x, wanted[name], atol=3e-5, err_msg=name)


def test_it_resumes_exactly_and_hands_down_its_critic(single_steps):
    settings = {"algorithm": "reppo", "total_steps": 96, "seeds": 2, "eval_episodes": 4, **SMALL}
    whole = pj.run("Pendulum-v1", **settings)
    assert_same_run(pj.resume(pj.run("Pendulum-v1", **settings, callback=stop_at(32)).path), whole)
    again = pj.run("Pendulum-v1", **settings, init_from=whole.path, lr=0.0)
    old, new = final_state(whole), final_state(again)
    critic = [name for name in old if ".algorithm.critic." in name]
    assert critic and all(np.array_equal(old[name], new[name]) for name in critic)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "REPPO takes continuous actions"),
        ("Pendulum-v1", {"memory": "gru"}, "reppo doesn't use memory"),
        ("Pendulum-v1", {"extensions": ["rnd"]}, "RND"),
    ],
)
def test_what_it_lacks_is_refused_by_name(env, settings, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.run(env, algorithm="reppo", **settings)

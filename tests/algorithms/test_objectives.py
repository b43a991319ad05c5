import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, Noise, assert_same, differ, rollout_of, small

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.algorithms import ppo as algorithm
from purejaxppo.algorithms.ppo import KL_COEF_RULES
from purejaxppo.networks import Outputs

RATIO = np.array([1.5, 1.5, 0.5, 0.5, 1.0])
ADVANTAGE = np.array([2.0, -2.0, 2.0, -2.0, 1.0])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("clip", [-2.4, 3, -1, 1.6, -1]),
        ("adaptive_kl", [-2.7, 3.3, -0.7, 1.3, -0.7]),
        ("clip_kl", [-2.1, 3.3, -0.7, 1.9, -0.7]),
        ("a2c", [2, -2, 2, -2, 1]),
        ("spo", [-1.75, 4.25, 0.25, 2.25, -1]),
        # 1 − 2·tanh(1/2) = 0.075766 and 2·ln 2 − 0.6·tanh(2·ln 2 / 0.6) = 0.797991
        ("dpo", [-2.924234, 3, -1, 1.797991, -1]),
    ],
)
def test_losses_worked_by_hand(name, expected):
    ones = np.ones(5)
    terms = algorithm.Terms(RATIO, np.log(RATIO), -ones, ADVANTAGE, kl=0.1 * ones, entropy=ones)
    found = algorithm.OBJECTIVES[name](terms, pj.Hyper(clip=0.2, kl_coef=3.0))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("rule", "expected"), [("paper", [0.5, 0.5, 1, 2, 2]), ("rllib", [0.5, 1, 1, 1, 1.5])]
)
def test_kl_rules(rule, expected):
    measured = jnp.array([0.004, 0.006, 0.012, 0.018, 0.03])
    np.testing.assert_array_equal(KL_COEF_RULES[rule].adapt(1.0, measured, 0.01), expected)


@pytest.mark.parametrize("rule", KL_COEF_RULES.values())
def test_the_kl_coefficient_comes_back_from_either_extreme(rule):
    def after_a_thousand(kl):
        return jax.lax.fori_loop(0, 1000, lambda _, c: rule.adapt(c, kl, 0.01), 1.0)

    lowest, highest = after_a_thousand(0.0), after_a_thousand(1.0)
    assert rule.adapt(lowest, 1.0, 0.01) > lowest > 0
    assert rule.adapt(highest, 0.0, 0.01) < highest < np.inf


def test_the_coefficient_and_the_rate_follow_the_measured_kl():
    config = small(3, objective="adaptive_kl", kl_rule="rllib", kl_lr=True, anneal_lr=False)
    ppo = pj.PPO(Noise(), config)
    targets = jnp.array([1e-12, 100.0])
    _, metrics = jax.vmap(lambda t: ppo.train(KEY, pj.Hyper(lr=0.09, kl_target=t)))(targets)
    np.testing.assert_allclose(metrics["kl_coef"], [[1, 1.5, 2.25], [1, 0.5, 0.25]])
    np.testing.assert_allclose(metrics["lr"], [[0.09, 0.06, 0.04], [0.09, 0.135, 0.2025]], 1e-6)


def test_kl_stop_ends_the_updates_of_a_rollout():
    ppo = pj.PPO(Noise(), small(1, kl_stop=True, epochs=3))
    targets = jnp.array([1e-5, 100.0])
    state, _ = jax.vmap(lambda t: ppo.train(KEY, pj.Hyper(lr=0.1, kl_target=t)))(targets)
    steps_taken = optax.tree.get(state.learners["agent"].opt_state, "count")
    np.testing.assert_array_equal(steps_taken, [1, 6])


@pytest.mark.parametrize(
    ("grads", "most", "step"),
    [([3.0, 4], 1.0, [0.6, 0.8]), ([0.0, 0], 1.0, [0, 0]), ([3.0, 4], np.inf, [3, 4])],
)
def test_gradients_are_clipped_by_norm(grads, most, step):
    learner = pj.PPO(Noise(), small(optimizer="sgd")).teams["agent"].learner
    params, hyper = jnp.zeros(2), pj.Hyper(lr=1.0, max_grad_norm=most)
    after, *_ = core.gradient_step(
        learner, lambda x: (x @ jnp.array(grads), {}), params, learner.init_optimizer(params), hyper
    )
    np.testing.assert_allclose(-after, step, rtol=1e-6)


@pytest.mark.parametrize(("hyper", "slope"), [({}, 0.5 * (1 - 100)), ({"value_clip": 0.2}, 0)])
def test_values_are_clipped_only_on_request(hyper, slope):
    ppo = pj.PPO(Noise(), small())
    rollout = rollout_of(ppo)
    zeros = 0 * rollout.value
    recorded = rollout.action, rollout.distribution, rollout.log_prob
    sample = algorithm.Sample(*recorded, zeros, zeros, zeros + 100, rollout.valid)

    def mean_loss(value):
        outputs = Outputs(None, rollout.distribution, zeros + value, None, {})
        return algorithm.loss(ppo.config, None, outputs, sample, pj.Hyper(**hyper))[0].mean()

    assert jax.grad(mean_loss)(1.0) == pytest.approx(slope, rel=1e-5)


def test_a_users_objective_trains_like_the_built_in_one():
    def mine(terms, hyper):
        bounded = jnp.clip(terms.ratio, 1 - hyper.clip, 1 + hyper.clip)
        return jnp.maximum(-terms.advantage * terms.ratio, -terms.advantage * bounded)

    own, built_in = (pj.PPO(Noise(), small(objective=x)).train(KEY) for x in (mine, "clip"))
    assert_same(own, built_in, 1e-5)


def test_an_objective_that_averages_is_refused():
    ppo = pj.PPO(Noise(), small(objective=lambda terms, hyper: terms.ratio.mean()))
    with pytest.raises(pj.UsageError, match="one for each sample"):
        jax.eval_shape(ppo.train, KEY)


def test_a_users_optimiser_sees_the_layers():
    def critic_only(lr):
        def labels(params):
            return {name: "learn" if "critic" in name else "rest" for name in params}

        return optax.partition({"learn": optax.sgd(lr), "rest": optax.set_to_zero()}, labels)

    ppo = pj.PPO(Noise(), small(optimizer=critic_only))
    before, after = (s.learners["agent"].params for s in (ppo.init(KEY), ppo.train(KEY)[0]))
    assert_same(before["actor_0"], after["actor_0"])
    assert differ(before["critic_0"], after["critic_0"])


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [(optax.inject_hyperparams(optax.sgd), "keeps the learning rate"), ("lbfgs", "needs more")],
)
def test_an_optimiser_that_cant_follow_lr_is_refused(optimizer, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(Noise(), small(optimizer=optimizer))


@pytest.mark.parametrize("name", ["muon", "adafactor", "lion", "rmsprop", "adamw", "lamb"])
def test_optimisers_by_name_keep_the_shapes(name):
    ppo = pj.PPO(Noise(), small(optimizer=name))
    assert jax.eval_shape(ppo.train, KEY)[0] == jax.eval_shape(ppo.init, KEY)

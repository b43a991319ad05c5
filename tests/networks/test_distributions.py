"""The distributions of Box actions, held to distrax and SciPy, and users' own."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym
from helpers import KEY, Noise, assert_ratio_is_one, ratio_error, small
from scipy import integrate, stats

import purejaxppo as pj
from purejaxppo.networks.actions import ActionSpace
from purejaxppo.networks.distributions import Beta, Categorical, Normal, TanhNormal, key_noise
from purejaxppo.networks.own_distribution import OwnActionSpace

BOX = gym.Box(np.float32([-1, 2]), np.float32([3, 2.5]))
CENTRE, HALF = jnp.array([1.0, 2.25]), jnp.array([2.0, 0.25])


def squashed(outputs):
    mean, spread = jnp.split(outputs, 2, axis=-1)
    base = distrax.Normal(mean, jax.nn.softplus(spread) + 3)
    return distrax.Transformed(base, distrax.Tanh())


def mixture(outputs):
    weights, means = outputs[:3], outputs[3:].reshape(3, 2)
    parts = distrax.MultivariateNormalDiag(means, jnp.ones((3, 2)))
    return distrax.MixtureSameFamily(distrax.Categorical(logits=weights), parts)


def pair(kind, seed):
    """Ours and distrax's."""
    a, b = jnp.asarray(np.random.default_rng(seed).uniform(0.2, 1.2, (2, 2)), jnp.float32)
    if kind == "categorical":
        return Categorical(jnp.stack([a, b])), distrax.Categorical(logits=jnp.stack([a, b]))
    if kind == "normal":
        return Normal(a, b), distrax.Normal(a, b)
    if kind == "beta":
        theirs = distrax.Beta(1 + 3 * a, 1 + b), distrax.ScalarAffine(CENTRE - HALF, 2 * HALF)
        return Beta(1 + 3 * a, 1 + b, CENTRE, HALF), distrax.Transformed(*theirs)
    squash = distrax.Chain([distrax.ScalarAffine(CENTRE, HALF), distrax.Tanh()])
    return TanhNormal(Normal(a, b), CENTRE, HALF), distrax.Transformed(distrax.Normal(a, b), squash)


@pytest.mark.parametrize("kind", ["categorical", "normal", "tanh_normal", "beta"])
def test_ours_agree_with_distrax(kind):
    (ours, theirs), (our_other, their_other) = pair(kind, 0), pair(kind, 1)
    value = jnp.array([1, 0]) if kind == "categorical" else jnp.array([0.3, 2.45])
    np.testing.assert_allclose(ours.log_prob(value), theirs.log_prob(value), atol=2e-5)
    inner = [getattr(each, "distribution", each) for each in (theirs, their_other)]
    np.testing.assert_allclose(
        ours.kl_divergence(our_other), inner[0].kl_divergence(inner[1]), atol=1e-5
    )
    if kind != "tanh_normal":  # distrax has neither for it
        np.testing.assert_allclose(ours.entropy(), theirs.entropy(), atol=1e-5)
        np.testing.assert_allclose(ours.mode(), theirs.mode(), atol=1e-5)


@pytest.mark.parametrize(("mean", "std"), [(0.0, 1.0), (1.5, 0.3), (-2.0, 2.0)])
def test_a_squashed_entropy_is_the_integral(mean, std):
    def slope(u):
        return stats.norm.pdf(u, mean, std) * -2 * np.log(np.cosh(u))

    exact = stats.norm.entropy(mean, std) + integrate.quad(slope, -30, 30, points=[mean])[0]
    one = jnp.ones(1)
    found = TanhNormal(Normal(mean * one, std * one), 0 * one, 2 * one).entropy()
    assert found[0] == pytest.approx(exact + np.log(2), abs=0.005)


def test_at_a_bound_the_ratio_is_that_of_the_tails():
    one = jnp.ones(2)
    old, new = (TanhNormal(Normal(x * one, 3 * one), 0 * one, one) for x in (4.0, 5.0))
    bounds, edge = jnp.array([1.0, -1.0]), np.arctanh(1 - 1e-4)
    exact = [stats.norm.sf(edge, 5 * s, 3) / stats.norm.sf(edge, 4 * s, 3) for s in (1, -1)]
    np.testing.assert_allclose(jnp.exp(new.log_prob(bounds) - old.log_prob(bounds)), exact, 1e-3)


def test_betas_samples_follow_it():
    parts = (jnp.full((4000, 1), x) for x in (2.0, 5.0, 1.0, 2.0))
    draws = Beta(*parts).sample(key_noise(KEY, (4000, 1)))[:, 0]
    assert stats.kstest(draws, stats.beta(2, 5, loc=-1, scale=4).cdf).statistic < 0.04


def test_a_state_dependent_deviation_begins_at_initial_std_and_is_bounded():
    space = ActionSpace(BOX, "normal", initial_std=0.5)
    outputs = jnp.array([[0.0, 0, 0, 0], [0, 0, np.log(2), 99]])
    found = space.distribution(outputs, jnp.zeros(0)).parts[0].std
    np.testing.assert_allclose(found, HALF * np.array([[0.5, 0.5], [1, np.e**2]]), rtol=1e-5)


def test_an_own_distribution_without_formulas_gets_estimates():
    outputs = jax.random.normal(KEY, (2, 500, 2)) * 0.3
    unit = gym.Box(-1, 1, (1,))

    def narrow(x):
        return distrax.Transformed(distrax.Normal(x[:1], jnp.exp(x[1:])), distrax.Tanh())

    spaces = OwnActionSpace(unit, narrow, None), ActionSpace(unit, "tanh_normal", 1.0)
    (own, own_new), (exact, new) = (
        [s.distribution(x, jnp.zeros(0)) for x in outputs] for s in spaces
    )
    np.testing.assert_allclose(own.mode(), exact.mode(), atol=1e-6)
    np.testing.assert_allclose(own.entropy().mean(), exact.entropy().mean(), atol=0.03)
    np.testing.assert_allclose(
        *(np.median(x) for x in (own.kl_divergence(own_new), exact.kl_divergence(new))), 0.3
    )
    assert np.isfinite(own.log_prob(jnp.ones((500, 1)))).all()


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (gym.Tuple([BOX, gym.Discrete(3)]), {"distribution": "tanh_normal", "initial_std": 5}),
        (BOX, {"distribution": "beta"}),
        (BOX, {"state_dependent_std": True}),
        (gym.Box(-1, 1, (2,)), {"distribution": squashed}),
        (BOX, {"distribution": mixture, "distribution_outputs": 9}),
        (gym.Discrete(3, start=5), {"distribution": lambda x: distrax.Categorical(logits=x)}),
    ],
    ids=["tanh", "beta", "state", "own-tanh", "own-mixture", "own-discrete"],
)
def test_without_learning_the_ratio_is_one(space, settings):
    ppo = pj.PPO(Noise(action_space=space), small(objective=ratio_error, **settings))
    state, metrics = ppo.train(KEY, pj.Hyper(lr=0.0))
    assert_ratio_is_one(metrics)
    assert not metrics["discarded"].any()
    assert space.contains(jax.device_get(ppo.policy(state).act(jnp.full(3, 99.0), key=KEY)[0]))


@pytest.mark.parametrize("kind", ["normal", "tanh_normal", "beta"])
def test_a_policys_distribution_is_distraxs_and_its_mode_is_the_action(kind):
    space = gym.Dict(move=BOX, tool=gym.MultiDiscrete([2, 3]), fire=gym.Discrete(4))
    ppo = pj.PPO(Noise(action_space=space), small(distribution=kind))
    policy, obs = ppo.policy(ppo.init(KEY)), jnp.full(3, 2.0)
    found = policy.distribution(obs)
    assert isinstance(found, distrax.Distribution)
    jax.tree.map(np.testing.assert_allclose, found.mode(), policy.act(obs)[0])
    assert np.isfinite(found.log_prob(found.sample(seed=KEY) | {"move": BOX.high}))
    assert found.entropy().shape == ()


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (gym.Box(-np.inf, np.inf, (1,)), {"distribution": "beta"}, "needs finite bounds"),
        (BOX, {"distribution": "beta", "state_dependent_std": True}, "is for the distributions"),
        (BOX, {"distribution_outputs": 3}, "no effect without a function"),
        (
            gym.Box(-1, 1, (3,)),
            {"distribution": mixture},
            "mixture failed, at .*test_distributions",
        ),
        (BOX, {"distribution": lambda x: distrax.Normal(x[0], 1.0)}, "but the action is Box"),
    ],
)
def test_mistakes_are_named(space, settings, message, compilations):
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(Noise(action_space=space), small(**settings))
    assert not compilations

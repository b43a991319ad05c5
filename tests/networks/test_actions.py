import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import KEY, Noise, rollout_of, small
from scipy import special, stats

import purejaxppo as pj
from purejaxppo.environments.spaces import as_tree
from purejaxppo.networks.actions import ActionSpace
from purejaxppo.networks.distributions import Categorical, Normal


def distribution_of(space, outputs=None, mask=None):
    actions = ActionSpace(as_tree(space, "action"))
    outputs = jnp.zeros(actions.num_outputs) if outputs is None else jnp.asarray(outputs)
    return actions, actions.distribution(outputs, jnp.zeros(actions.num_stds), mask)


def test_a_sample_is_stored_as_drawn_and_clipped_for_the_environment():
    actions, distribution = distribution_of(Box(-1.0, 1.0, (1,)))
    action = distribution.sample([jnp.array([3.0])])
    assert (action, actions.clip(action)) == (3, 1)
    assert distribution.log_prob(action) == pytest.approx(-5.41894, abs=1e-5)


def test_the_rollout_keeps_the_sample_while_the_environment_gets_it_clipped():
    class Echo(Noise):
        def step(self, key, state, action, params):
            return None, pj.TimeStep(jnp.full(3, 100.0), action[0], False)

    rollout = rollout_of(pj.PPO(Echo(action_space=Box(2.0, 6.0, (1,))), small()))
    assert rollout.action.min() < 2 < 6 < rollout.action.max()
    np.testing.assert_array_equal(rollout.reward, rollout.action[..., 0].clip(2, 6))
    mean, std = rollout.distribution.parts[0]
    expected = stats.norm.logpdf(rollout.action, mean, std)[..., 0]
    np.testing.assert_allclose(rollout.log_prob, expected, rtol=1e-5)


def test_any_bounds_give_a_usable_start():
    largest = np.finfo(np.float32).max
    low = np.float32([-np.inf, 5, -np.inf, 2, -largest, 0])
    high = np.float32([np.inf, np.inf, -3, 2, largest, 1000])
    actions, distribution = distribution_of(Box(low, high))
    np.testing.assert_array_equal(distribution.parts[0].mean, [0, 5, -3, 2, 0, 500])
    np.testing.assert_array_equal(distribution.parts[0].std, [1, 1, 1, 1, 1, 500])
    assert Box(low, high).contains(np.asarray(actions.clip(jnp.full(6, 1e4))))


def test_a_mask_beats_any_logit():
    mask = jnp.array([1, 1, 0])
    _, distribution = distribution_of(Discrete(3), [0.0, 0, 100], mask)
    np.testing.assert_allclose(
        np.exp([distribution.log_prob(jnp.array(a)) for a in range(3)]), [0.5, 0.5, 0]
    )
    assert distribution.entropy() == pytest.approx(np.log(2))

    def everything(logits):
        _, new = distribution_of(Discrete(3), logits, mask)
        return new.entropy() + new.log_prob(jnp.array(0)) + distribution.kl_divergence(new)

    np.testing.assert_allclose(jax.grad(everything)(jnp.array([0.0, 0, 100])), [0.5, -0.5, 0])


def test_a_mask_that_allows_nothing_is_reported_and_gives_no_nan():
    class Stuck(Noise):
        def reset(self, key, params):
            return None, {"x": 0, "action_mask": jnp.zeros(3, bool)}

        def step(self, key, state, action, params):
            return None, pj.TimeStep(self.reset(key, params)[1], action, True)

    env = Stuck(Dict(x=Discrete(2), action_mask=MultiBinary(3)))
    with pytest.warns(RuntimeWarning, match="Member 0 .* iteration 0 .* mask allowed nothing"):
        run = pj.run(pj.PPO(env, small()))
    assert run.metrics.empty_masks.tolist() == [32, 32]
    assert run.metrics.notna().all(axis=None)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (MultiDiscrete([2, 3]), 1.791759),
        (Tuple([Discrete(2), Box(-1.0, 1.0, (1,))]), 2.112086),
        (MultiBinary([2, 2]), 4 * np.log(2)),
    ],
)
def test_entropy_at_the_start(space, expected):
    _, distribution = distribution_of(space)
    assert distribution.entropy() == pytest.approx(expected, abs=1e-5)


def test_samples_follow_the_stated_probabilities():
    space = MultiDiscrete([2, 3], start=[-1, 5])
    outputs = jnp.tile(jnp.array([0.3, -0.4, 1.0, 0.0, -1.0]), (20_000, 1))
    actions, distribution = distribution_of(space, outputs)
    drawn = distribution.sample(actions.noise(KEY, (20_000,)))
    kinds, first, counts = np.unique(drawn, axis=0, return_index=True, return_counts=True)
    assert kinds.tolist() == [[a, b] for a in (-1, 0) for b in (5, 6, 7)]
    stated = np.exp(distribution.log_prob(drawn))[first]
    np.testing.assert_allclose(counts / 20_000, stated, atol=0.01)


@pytest.mark.parametrize(
    "mask",
    [
        jnp.array([0, 1, 0, 0, 1, 1, 0]),
        {"keys": jnp.array([0, 1, 0, 0, 1]), "turn": jnp.array([1, 0])},
    ],
)
def test_masks_reach_each_discrete_part_of_a_mixture(mask):
    space = Dict(keys=MultiDiscrete([2, 3]), move=Box(-1.0, 1.0, (2,)), turn=Discrete(2))
    actions, distribution = distribution_of(space, mask=mask)
    for key in jax.random.split(KEY, 5):
        action = distribution.sample(actions.noise(key, ()))
        assert (action["keys"].tolist(), action["turn"]) == ([1, 2], 0)


def test_a_mask_of_the_wrong_length_is_refused():
    with pytest.raises(pj.UsageError, match="action_mask has 4 flags, but needs 3"):
        pj.PPO(Noise(Dict(x=Discrete(2), action_mask=MultiBinary(4))), small())


def test_the_distributions_agree_with_scipys():
    logits = np.array([[0.3, -1.0, 2.0], [1.0, 0.0, 0.5]])
    old, new = map(Categorical, logits)
    expected = stats.entropy(*special.softmax(logits, axis=1))
    assert old.kl_divergence(new) == pytest.approx(expected, rel=1e-5)

    (old, new), (p, q) = ([kind(1.0, 0.5), kind(-0.3, 2.0)] for kind in (Normal, stats.norm))
    assert old.kl_divergence(new) == pytest.approx(
        p.expect(lambda x: p.logpdf(x) - q.logpdf(x)), rel=1e-5
    )
    assert (old.entropy(), old.log_prob(0.2)) == pytest.approx((p.entropy(), p.logpdf(0.2)), 1e-5)

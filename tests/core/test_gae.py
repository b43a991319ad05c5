import numpy as np
import pytest

import purejaxppo as pj


def test_the_last_step_counts():
    zeros, last = np.zeros(4), [0, 0, 0, 1]
    advantages, targets = pj.gae([1, 1, 1, 1], zeros, zeros, last, zeros, gamma=0.5, gae_lambda=1)
    np.testing.assert_allclose(advantages, [1.875, 1.75, 1.5, 1])
    np.testing.assert_allclose(targets, advantages)


@pytest.mark.parametrize(
    ("next_value", "terminated", "truncated", "expected"),
    [
        (4, 0, 0, [3.6296, 2.68, 1.5]),
        (10, 0, 1, [6.74, 7, 1.5]),
        (10, 1, 0, [0.26, -2, 1.5]),
        (10, 1, 1, [0.26, -2, 1.5]),
        (np.nan, 1, 0, [0.26, -2, 1.5]),
    ],
)
def test_each_kind_of_end(next_value, terminated, truncated, expected):
    advantages, targets = pj.gae(
        [1, 1, 1], [2, 3, 4], [3, next_value, 5], [0, terminated, 0], [0, truncated, 0],
        gamma=0.9, gae_lambda=0.8,
    )  # fmt: skip
    np.testing.assert_allclose(advantages, expected, rtol=1e-5)
    np.testing.assert_allclose(targets, np.add(expected, [2, 3, 4]), rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_equals_the_forward_sum_of_the_definition(seed):
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.normal(size=(3, 12, 3))
    terminated, truncated = rng.random((2, 12, 3)) < 0.15
    gamma, gae_lambda = rng.random(2)
    deltas = rewards + gamma * next_values * ~terminated - values
    expected = np.zeros_like(deltas)
    for start, env in np.ndindex(12, 3):
        for t in range(start, 12):
            expected[start, env] += (gamma * gae_lambda) ** (t - start) * deltas[t, env]
            if terminated[t, env] or truncated[t, env]:
                break
    found, _ = pj.gae(
        rewards, values, next_values, terminated, truncated, gamma=gamma, gae_lambda=gae_lambda
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_unlike_shapes_are_refused_and_not_broadcast():
    flat = np.zeros(3)
    with pytest.raises(AssertionError, match="shapes"):
        pj.gae(flat, np.zeros((3, 1)), flat, flat, flat)

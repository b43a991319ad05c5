"""An informative number reaches the network at a useful size, whatever its space says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers import KEY, Clock, Noise, small

import purejaxppo as pj
from purejaxppo.runs import migrate


class Cue:
    """One step. The first element is `low` or `high`, and names the action that pays `reward`.

    The other elements are noise up to `others`, or without it, repeat the cue.
    """

    action_space = Discrete(2)

    def __init__(self, space, low, high, others=None, reward=(0.0, 1.0)):
        self.observation_space, self.others, self.reward = space, others, reward
        self.cues = np.array([low, high], space.dtype)

    def reset(self, key, params):
        cue_key, noise_key = jax.random.split(key)
        right, space = jax.random.randint(cue_key, (), 0, 2), self.observation_space
        cue = jnp.asarray(self.cues)[right]
        obs = jnp.full(space.shape, cue)
        if self.others is not None:
            obs = (self.others * jax.random.uniform(noise_key, space.shape)).astype(cue.dtype)
        return right, obs.at[(0,) * obs.ndim].set(cue)

    def step(self, key, right, action, params):
        reward = jnp.where(action == right, self.reward[1], self.reward[0])
        return right, pj.TimeStep(self.reset(key, params)[1], reward, True)


def share_right(env):
    ppo = pj.PPO(env, pj.Config(total_steps=20 * 1024))
    returns = jax.jit(lambda key: ppo.evaluate(ppo.train(key)[0], key, episodes=512))(KEY)
    return np.mean(np.asarray(returns) > np.mean(env.reward))


def invented_cue(seed):
    chance = np.random.default_rng(seed)
    dtype = np.dtype([np.float32, np.int32, np.uint8, np.float64, np.int16, np.int64][seed % 6])
    shape = [(3,), (2, 2), (5, 6, 5), (1,), (6, 6), (3, 5, 5)][chance.integers(6)]
    if dtype.kind == "f":
        gap = 10 ** chance.uniform(-9, 6)
        low, most = gap * chance.choice([0, -50, 1000]), np.inf
    else:
        most = min(np.iinfo(dtype).max, 10**7)
        gap, low = 1, chance.choice([0, min(most - 1, 20_000)])
    others = 10 ** chance.uniform(0, np.log10(min(most, 1e7))) if np.prod(shape) <= 4 else None
    space = Box(-most * (dtype.kind != "u"), most, shape, dtype.type)
    return Cue(space, low, low + gap, others, (0.0, 10 ** chance.uniform(-8, 6)))


CUES = {
    "flag beside cash": Cue(Box(np.zeros(2), np.array([1, 10_000]), dtype=np.int32), 0, 1, 10_000),
    "prices": Cue(Box(-np.inf, np.inf, (5, 6, 5)), 1000, 1020),
    "tiny": Cue(Box(0, 1, (1,)), 0, 1e-8, reward=(0, 1e-8)),
    "rewards far from 0": Cue(Box(0, 1, (1,)), 0, 1, reward=(1000, 1020)),
} | {f"seed {seed}": invented_cue(seed) for seed in range(6)}


@pytest.mark.parametrize("name", CUES)
def test_the_defaults_learn_a_cue_of_any_size_type_and_shape(name):
    assert share_right(CUES[name]) > 0.9  # chance is 0.5, give or take 0.02


@pytest.mark.optimised
def test_a_reward_that_never_varies_has_its_own_value():
    ppo = pj.PPO(Clock(ends_at=1), pj.Config(total_steps=60 * 1024))
    assert ppo.policy(jax.jit(ppo.train)(KEY)[0]).value(np.zeros(1)) == pytest.approx(1, abs=0.05)


PARTS = Dict(
    cash=Box(np.zeros(2), np.array([1, 10_000]), dtype=np.int32),
    flags=MultiBinary(3),
    picture=Box(0, 255, (16, 16, 3), np.uint8),
    tiles=Box(0, 255, (7, 7, 3), np.uint8),
    vector=Box(0, 1, (2,)),
)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["standardised", "as it is", "divided by 255", "standardised", "standardised"]),
        (
            {"normalize_obs": False},
            ["each element divided by its bound", "as it is", *["divided by 255"] * 2, "as it is"],
        ),
        (
            migrate.settings({"scaling": "by_type"}),
            ["divided by 10000", "as it is", *["divided by 255"] * 2, "standardised"],
        ),
    ],
)
def test_describe_says_what_is_done_to_each_part(settings, expected):
    lines = pj.PPO(Noise(PARTS), small(**settings)).describe().splitlines()[:5]
    assert [line.split(" -> ")[1].split(",")[0] for line in lines] == expected


def test_an_action_without_effect_keeps_a_bounded_deviation():
    class Idle(Clock):
        action_space = Box(-1.0, 1.0, (1,))

    ppo = pj.PPO(Idle(reward=0.0), small(12, anneal_lr=False))
    deviation = ppo.train(KEY, pj.Hyper(lr=0.2, entropy_coef=100))[1]["action_std"]
    assert deviation[-1] == pytest.approx(np.exp(2))
    assert deviation.max() <= deviation[-1]

"""Every part of an observation gets its say, whatever its width, type or scale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import KEY, Noise, sample, small

import purejaxppo as pj
from purejaxppo.core.normalisers import Moments


def reals(width, scale, offset=0.0):
    space = Box(offset - scale, offset + scale, (width,))
    return space, lambda noise, cue: noise.at[0].set(offset + scale * (cue - 0.5))


def picture(*shape):
    def with_cue(noise, cue):
        is_lit = (jnp.arange(shape[0]) < shape[0] // 2) == cue
        return (noise // 2 + 127 * is_lit.reshape(-1, *[1] * (len(shape) - 1))).astype(np.uint8)

    return Box(0, 255, shape, np.uint8), with_cue


# Each is a space, and the way to write a cue of 0 or 1 into its noise.
PARTS = [
    reals(1, 1e-8),
    reals(3, 1e9),
    reals(2, 1.0, offset=1e4),
    reals(60, 1e-3),
    picture(12, 12),
    picture(16, 16, 3),
    (Discrete(2), lambda noise, cue: cue),
    (Discrete(30, start=5), lambda noise, cue: 5 + 29 * cue),
    (MultiDiscrete([2, 5]), lambda noise, cue: noise.at[0].set(cue)),
    (MultiBinary(9), lambda noise, cue: noise.at[4].set(cue.astype(noise.dtype))),
]


class Hidden:
    """One of four nested parts holds the cue, and the others noise. `params` says which."""

    action_space, max_steps, default_params = Discrete(2), None, {"place": 0}

    def __init__(self, parts):
        self.parts = parts
        self.observation_space = self.nested([space for space, _ in parts], Dict, Tuple)

    @staticmethod
    def nested(x, as_dict=dict, as_tuple=tuple):
        return as_dict(a=x[0], b=as_tuple([x[1], as_dict(c=x[2], d=x[3])]))

    def reset(self, key, params):
        cue_key, *keys = jax.random.split(key, 5)
        cue, values = jax.random.randint(cue_key, (), 0, 2), []
        for i, (space, with_cue) in enumerate(self.parts):
            noise = sample(keys[i], space)
            values.append(jnp.where(params["place"] == i, with_cue(noise, cue), noise))
        return cue, self.nested(values)

    def step(self, key, cue, action, params):
        following, obs = self.reset(key, params)
        return following, pj.TimeStep(obs, action == cue, True)


@pytest.mark.optimised
@pytest.mark.parametrize("seed", range(3))
def test_whichever_part_holds_the_cue_it_is_learned(seed):
    rng = np.random.default_rng(seed)
    others = rng.choice([0, 1, 2, 3, 6, 7, 8, 9], 3, replace=False)
    parts = [PARTS[i] for i in rng.permutation([4 + seed % 2, *others])]
    ppo = pj.PPO(Hidden(parts), pj.Config(total_steps=16_384, shared=True))

    @jax.jit
    def share_right(place):
        return ppo.evaluate(ppo.train(KEY, env_params={"place": place})[0], KEY).mean()

    assert min(share_right(place) for place in range(4)) > 0.85


class ThreeCues:
    observation_space = Tuple([PARTS[4][0], Discrete(3), MultiDiscrete([2, 5])])
    action_space, max_steps, default_params = MultiDiscrete([2, 3, 5]), None, None

    def reset(self, key, params):
        cue_key, noise_key = jax.random.split(key)
        cue = jax.random.randint(cue_key, (4,), 0, jnp.array([2, 3, 5, 2]))
        image = PARTS[4][1](sample(noise_key, PARTS[4][0]), cue[0])
        return cue[:3], (image, cue[1], cue[3:1:-1])

    def step(self, key, cue, action, params):
        following, obs = self.reset(key, params)
        return following, pj.TimeStep(obs, (action == cue).sum(), True)


@pytest.mark.optimised
def test_an_image_doesnt_swamp_the_small_parts_beside_it():
    ppo = pj.PPO(ThreeCues(), pj.Config(total_steps=30_720))
    assert ppo.evaluate(ppo.train(KEY)[0], KEY).mean() > 2.8


def test_an_input_that_never_varied_is_not_amplified_and_a_tiny_one_is():
    ppo = pj.PPO(Noise(Box(-1.0, 1e4, (3,))), small())
    tiny = 1e-8 * jax.random.normal(KEY, (64,))
    seen = jnp.stack([0 * tiny, 0 * tiny + 1000.3, tiny], axis=1)
    policy = ppo.policy(ppo.init(KEY)).fit_normalizer(seen)

    def change(step):
        return abs(policy.value(seen[0] + jnp.array(step)) - policy.value(seen[0]))

    assert change([1e-6, 0, 0]) < 1e-5
    assert change([0, 1e-2, 0]) < 1e-4
    assert change([0, 0, 1e-8]) > 1e-4


@pytest.mark.optimised
def test_a_normaliser_stays_true_after_thirty_billion_steps():
    """It has seen 3e10 numbers of variance 1, and then sees a thirtieth more of variance 9."""
    count = jnp.array(divmod(30_000_000_000, 2**24), jnp.int32)
    stats = Moments(mean=jnp.float32(3), var=jnp.float32(1), count=count)
    batch, valid = 4 + 3 * jnp.tile(jnp.array([-1.0, 1.0]), 256), jnp.ones(512, bool)
    stats = jax.lax.fori_loop(0, 1_953_125, lambda _, x: x.update(batch, valid), stats)
    assert stats.mean == pytest.approx(3 + 1 / 31, rel=1e-3)
    assert stats.var == pytest.approx((30 + 9) / 31 + 30 / 31**2, rel=0.01)


@pytest.mark.parametrize("shape", [(84, 84, 3, 3), (20, 30, 4, 3), (40, 40, 3, 8)])
def test_colour_frames_stacked_last_are_an_image(shape):
    ppo = pj.PPO(Noise(Box(0, 255, shape, np.uint8)), small())
    assert "divided by 255, cnn_channels_last" in ppo.describe()
    filters = ppo.teams["agent"].model.param_shapes["actor_body"]["part_0"]["Dense_0"]["kernel"]
    assert filters.shape[0] == 4 * 4 * shape[2] * shape[3]


def test_a_cloned_policy_without_statistics_keeps_its_inputs():
    ppo, obs = pj.PPO(Noise(), small()), np.full(3, 0.5)
    cloned = ppo.policy(ppo.init(KEY))
    state, _ = ppo.train(KEY, pj.Hyper(lr=0), policy=cloned)
    trained = ppo.policy(state).replace(return_stats=cloned.return_stats)
    np.testing.assert_allclose(trained.value(obs), cloned.value(obs), 1e-5)

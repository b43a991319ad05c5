import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from helpers import KEY, Noise, assert_ratio_is_one, ratio_error, rollout_of, sample, small

import purejaxppo as pj
from purejaxppo.networks.encoders import Encoder
from purejaxppo.networks.scaling import Scaling

GAME = Tuple([Box(0, 1, (2, 3, 32, 32)), MultiDiscrete([10] * 20), Discrete(3)])


def random_space(rng, depth, images):
    if depth:
        parts = [random_space(rng, rng.integers(depth), images) for _ in range(rng.integers(2, 4))]
        # Out of alphabetical order, which JAX sorts and Gymnasium may not.
        return Tuple(parts) if rng.random() < 0.5 else Dict(list(zip("zbm", parts, strict=False)))
    shape = tuple(rng.integers(1, 4, rng.integers(3)).tolist())
    low = float(rng.integers(-50, 50))
    parts = [
        Box(low, low + rng.integers(1, 20), shape),
        Box(-np.inf, np.inf, shape, np.float64),
        Box(-2, 5, shape, np.int32),
        Discrete(rng.integers(1, 5), start=rng.integers(-2, 3)),
        MultiDiscrete(rng.integers(1, 5, shape or 2)),
        MultiBinary(shape or 2),
    ] + [Box(0, 255, (6, 6, 2), np.uint8), Box(0, 1, (2, 1, 14, 14))] * images
    return parts[rng.integers(len(parts))]


@pytest.mark.parametrize("seed", range(6))
def test_random_nested_spaces_give_ratio_one_and_actions_within_the_space(seed):
    rng = np.random.default_rng(seed)
    env = Noise(random_space(rng, 3, images=True), random_space(rng, 2, images=False))
    memory = {"memory": "gru", "window": 3} if seed % 3 == 0 else {}
    ppo = pj.PPO(env, small(objective=ratio_error, shared=seed % 2 == 0, **memory))
    state = ppo.init(KEY, pj.Hyper(lr=0.0))
    state.learners["agent"].params["actor_head"]["kernel"] *= 20
    for _ in range(2):
        state, metrics = ppo.step(state)
        assert_ratio_is_one(metrics)
    action, _ = ppo.policy(state).act(sample(KEY, env.observation_space), key=KEY)
    assert env.action_space.contains(jax.tree.map(np.asarray, action))


def test_the_games_observation_is_stored_as_given_and_flattens_to_6347_features():
    ppo = pj.PPO(Noise(GAME), small(encoder={"0": "flatten"}))
    assert ppo.teams["agent"].model.param_shapes["actor_0"]["kernel"].shape == (6347, 8)
    stored = [(x.shape[2:], x.dtype) for x in rollout_of(ppo).obs]
    assert stored == [((2, 3, 32, 32), np.float32), ((20,), np.int32), ((), np.int32)]


def test_uint8_stays_uint8_and_pictures_categories_and_flags_are_not_standardised():
    space = Dict(
        pixels=Box(0, 255, (16, 16, 3), np.uint8), grid=Box(0, 1, (8, 8, 2)),
        speed=Box(0, 9, (2,)), gear=Discrete(3), lights=MultiBinary(2),
    )  # fmt: skip
    ppo = pj.PPO(Noise(space), small())
    state = ppo.init(KEY)
    assert rollout_of(ppo, state).obs["pixels"].dtype == np.uint8
    moments = state.learners["agent"].obs_stats.actor
    assert [part for part in moments if moments[part]] == ["grid", "speed"]


@pytest.mark.parametrize(
    ("space", "built"),
    [
        (Box(0, 255, (84, 84, 3), np.uint8), "cnn_channels_last"),
        (Box(0, 255, (4, 84, 84), np.uint8), "cnn_channels_first"),
        (Box(0, 255, (210, 160, 3), np.uint8), "cnn_channels_last"),
        (Box(0, 255, (3, 48, 64), np.uint8), "cnn_channels_first"),
        (Box(0, 255, (32, 32), np.uint8), "cnn_channels_last"),
        (Box(0, 1, (10, 10, 7)), "cnn_channels_last"),
        (GAME[0], "cnn_channels_first"),
        (Box(0, 1, (8, 8)), "standardised, flatten, 64 features"),
        (MultiDiscrete([2, 5]), "one_hot, 7 features"),
    ],
)
def test_the_description_says_what_the_space_chose(space, built):
    assert built in pj.PPO(Noise(space), small()).describe()


def test_channels_first_and_last_give_the_same_features():
    images = np.random.default_rng(0).integers(0, 256, (2, 3, 16, 20), np.uint8)
    first = Encoder(
        (Box(0, 255, (3, 16, 20), np.uint8),), ("cnn_channels_first",), (Scaling(divisor=255),)
    )
    last = Encoder(
        (Box(0, 255, (16, 20, 3), np.uint8),), ("cnn_channels_last",), (Scaling(divisor=255),)
    )
    features, params = first.init_with_output(KEY, images)
    np.testing.assert_allclose(last.apply(params, images.transpose(0, 2, 3, 1)), features, 1e-5)


def test_one_hot_respects_where_a_space_starts():
    encoder = Encoder((MultiDiscrete([2, 3], start=[-1, 4]),), ("one_hot",), (Scaling(),))
    assert encoder.apply({}, np.array([[-1, 6]])).tolist() == [[1, 0, 0, 0, 1]]


@pytest.mark.parametrize("shared", [False, True])
def test_the_critics_observation_never_reaches_the_actor(shared):
    env = Noise(Dict(x=Box(0, 1, (2,)), critic=Box(0, 1, (2,))), Box(-1.0, 1.0, (1,)))
    ppo = pj.PPO(env, small(shared=shared))
    policy = ppo.policy(ppo.init(KEY))
    one, other = ({"x": np.ones(2), "critic": np.full(2, secret)} for secret in (0.1, 0.9))
    assert policy.act(one)[0] == policy.act(other)[0] == policy.act({"x": np.ones(2)})[0]
    assert policy.value(one) != policy.value(other)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [({"sped": "flatten"}, "Did you mean 'speed'"), ({"speed": "cnn"}, "can't read speed")],
)
def test_a_wrong_encoder_is_explained(encoder, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(Noise(Dict(speed=Box(0, 1, (2,)))), small(encoder=encoder))


def test_an_unsupported_space_is_named():
    with pytest.raises(pj.UsageError, match=r"observation_space\.note is Text"):
        pj.PPO(Noise(Dict(note=Text(5))), small())

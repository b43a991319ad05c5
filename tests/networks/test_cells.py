"""The transformer and users' Flax cells as memory."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import KEY, Clock, Noise, assert_ratio_is_one, ratio_error, rollout_of, small
from scipy.special import softmax

import purejaxppo as pj
from purejaxppo.networks.transformer import Attention, Transformer


class Countdown(nn.RNNCellBase):
    """Begins at 10, not at 0."""

    def __call__(self, carry, x):
        return carry - 1, carry - 1

    @nn.nowrap
    def initialize_carry(self, rng, input_shape):
        return jnp.full((*input_shape[:-1], 1), 10.0)


class Forgetful(Countdown):
    def __call__(self, carry, x):
        return carry @ x, x


def test_attention_is_the_textbooks():
    rng, layer = np.random.default_rng(0), Attention(heads=2, window=3, dtype=jnp.float32)
    seen = rng.normal(size=(1, 3, 4)).astype(np.float32)
    given = seen[:, -1:], seen, np.array([[2, 1, 0]]), np.array([[[False, True, True]]])
    shapes = jax.eval_shape(lambda: layer.init(KEY, *given))["params"]
    w = {name: rng.normal(size=x.shape).astype(np.float32) for name, x in shapes.items()}
    expected = 0
    for h in range(2):
        query, keys = seen[0, -1] @ w["query"][:, h], seen[0, 1:] @ w["key"][:, h]
        weights = softmax(keys @ query / np.sqrt(2) + w["bias"][h, [1, 0]])
        expected += w["output"][:, h] @ (weights @ (seen[0, 1:] @ w["value"][:, h]))
    np.testing.assert_allclose(layer.apply({"params": w}, *given)[0, 0], expected, atol=1e-5)


def test_a_transformer_sees_its_window_within_the_episode_however_the_steps_are_cut():
    layer, x = Transformer(size=16, window=3, layers=1, heads=2), jax.random.normal(KEY, (1, 9, 2))
    first, blank = (np.arange(9) == 5)[None], layer.blank_carry(1)
    apply, params = jax.jit(layer.apply), jax.jit(layer.init)(KEY, blank, x, first)
    slopes = jax.jit(jax.jacfwd(lambda x: layer.apply(params, blank, x, first)[1][0, :, 0]))(x)
    depends_on = [np.flatnonzero(np.abs(row[0]).sum(-1)).tolist() for row in slopes]
    assert depends_on[3:] == [[1, 2, 3], [2, 3, 4], [5], [5, 6], [5, 6, 7], [6, 7, 8]]
    cache, pieces = blank, []
    for t in range(9):
        cache, piece = apply(params, cache, x[:, t, None], first[:, t, None])
        pieces.append(piece)
    np.testing.assert_allclose(jnp.hstack(pieces), apply(params, blank, x, first)[1], atol=1e-5)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_transformer_bootstraps_from_the_memory_of_its_episode(platform):
    config = small(
        num_envs=2, memory="transformer", memory_size=4, window=4, memory_options={"layers": 1}
    )
    ppo = pj.PPO(Clock(max_steps=6), config)
    state = ppo.init(KEY)
    rollout, policy, carry, values = (
        rollout_of(ppo, state, platform=platform),
        ppo.policy(state),
        None,
        [],
    )
    for time in jnp.arange(7.0)[:, None]:
        values.append(policy.value(time, carry))
        carry = policy.act(time, carry)[1]
    np.testing.assert_allclose(rollout.next_value[:, 1], values[1:] + values[1:3], atol=1e-5)


def test_a_cell_begins_each_episode_with_its_own_carry():
    ppo = pj.PPO(Clock(max_steps=3), small(num_envs=1, minibatches=1, memory=Countdown))
    state = ppo.init(KEY)
    state.learners["agent"].params["critic_head"]["kernel"] = jnp.ones((1, 1))
    assert rollout_of(ppo, state).value[:5, 0].tolist() == [9, 8, 7, 9, 8]
    assert ppo.policy(state).value(jnp.zeros(1)) == 9


@pytest.mark.parametrize(
    "memory",
    ["transformer", "flax.linen:OptimizedLSTMCell", nn.MGUCell(3), nnx.GRUCell],
    ids=["transformer", "class", "instance", "nnx"],
)
def test_without_learning_the_ratio_is_one(memory):
    config = small(memory=memory, memory_size=4, window=3, objective=ratio_error, shared=True)
    assert_ratio_is_one(pj.PPO(Noise(), config).train(KEY, pj.Hyper(lr=0.0))[1])


def test_actor_and_critic_have_cells_of_their_own():
    cells = nn.GRUCell(5), nnx.LSTMCell(8, 5, rngs=nnx.Rngs(0))
    for cell in cells:
        shapes = pj.PPO(Noise(), small(memory=cell)).teams["agent"].model.param_shapes
        assert shapes["actor_memory"] == shapes["critic_memory"] != {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": Forgetful}, r"The memory Forgetful failed, at .*test_cells.py:\d+"),
        ({"memory": nn.Dense}, "Dense has no initialize_carry"),
        ({"memory": "transformer", "memory_options": {"head": 2}}, "Did you mean 'heads'"),
        ({"memory": "transformer", "memory_size": 6}, "multiple of the 4 heads"),
        ({"memory": "gru", "memory_options": {"layers": 2}}, "has no effect"),
        ({"memory": "transfomer"}, "Did you mean 'transformer'"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(Noise(), small(**settings))

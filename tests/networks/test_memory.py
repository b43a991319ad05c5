import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import KEY, Clock, Noise, rollout_of, small

import purejaxppo as pj
from purejaxppo.core.minibatches import cut_into_windows
from purejaxppo.kernels.target import compiling_for
from purejaxppo.networks import memory


@pytest.fixture
def counting(monkeypatch):
    """Builds a trainer and a state whose value is the count of steps in the episode so far."""
    monkeypatch.setitem(memory._CELLS, "gru", (lambda carry, *_: (carry + 1, carry + 1), 1))

    def build(env, **settings):
        config = small(num_envs=1, rollout_steps=4, minibatches=1, memory="gru", memory_size=1)
        ppo = pj.PPO(env, config.replace(**settings))
        state = ppo.init(KEY)
        state.learners["agent"].params["critic_head"]["kernel"] = jnp.ones((1, 1))
        return ppo, state

    return build


def replayed(ppo, state, rollout):
    learner = ppo.teams["agent"].learner
    windows = cut_into_windows(learner, rollout, rollout.value)
    return windows, windows.outputs(learner, state.learners["agent"]).value


@pytest.mark.parametrize("env", [Clock(max_steps=2), Clock(ends_at=2)])
@pytest.mark.parametrize("window", [3, 4])
def test_the_carry_resets_at_either_end_in_rollout_and_replay(counting, env, window):
    ppo, state = counting(env, window=window)
    rollout = rollout_of(ppo, state)
    samples, values = replayed(ppo, state, rollout)
    assert rollout.value[:, 0].tolist() == values[samples.valid].tolist() == [1, 2, 1, 2]


def test_truncation_bootstraps_with_the_memory_of_the_episode(counting):
    ppo, state = counting(Clock(max_steps=3))
    assert rollout_of(ppo, state).next_value[:, 0].tolist() == [2, 3, 4, 2]


def test_each_window_starts_from_the_carry_before_its_first_step(counting):
    ppo, state = counting(Clock(), window=2)
    samples, values = replayed(ppo, state, rollout_of(ppo, state))
    assert samples.inputs.actor[..., 0].tolist() == [[0, 1], [2, 3]]
    assert samples.carry["critic"].tolist() == [[0], [2]]
    assert values.tolist() == [[1, 2], [3, 4]]


def test_the_carry_crosses_from_one_rollout_to_the_next(counting):
    ppo, state = counting(Clock())
    assert ppo.step(ppo.step(state)[0])[0].carries["agent"]["actor"].tolist() == [[8]]


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_cell_and_its_gradient_equal_flaxs_own(kind):
    layer, x = memory.RNN(kind, 9), jax.random.normal(KEY, (2, 5, 3))
    given = layer.blank_carry(2), x, jnp.zeros((2, 5), bool)
    cell, gates = (nn.GRUCell(9), "rzn") if kind == "gru" else (nn.LSTMCell(9), "ifgo")

    def ours(params):
        return layer.apply({"params": params}, *given)[1]

    def flaxs(params):
        own = {}
        for gate, *parts in zip(gates, *map(by_gate, jax.tree.leaves(params)), strict=True):
            x_bias, x_kernel, h_bias, h_kernel = parts
            if gate != "n":  # Flax gives the other gates one bias, on either side
                x_bias = h_bias = x_bias + h_bias
            own["i" + gate] = {"kernel": x_kernel, "bias": x_bias}
            own["h" + gate] = {"kernel": h_kernel, "bias": h_bias}
        return nn.RNN(cell).apply({"params": {"cell": own}}, x)

    def by_gate(array):
        return jnp.split(array, len(gates), -1)

    def with_gradient(apply, params):
        outputs, pull_back = jax.vjp(apply, params)
        return outputs, pull_back(jax.random.normal(KEY, outputs.shape))

    params = jax.tree.map(lambda p: p + 0.1, jax.jit(layer.init)(KEY, *given)["params"])
    found, expected = (jax.jit(with_gradient, static_argnums=0)(f, params) for f in (ours, flaxs))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_mingru_follows_its_equation_step_by_step(platform):
    rng, layer = np.random.default_rng(0), memory.MinGRU(4)
    h, x, first = rng.normal(size=(2, 4)), rng.normal(size=(2, 11, 3)), rng.random((2, 11)) < 0.2
    variables = layer.init(KEY, h, x, first)
    with compiling_for(platform):
        last, outputs = jax.jit(layer.apply)(variables, h, x, first)
    weights = jax.device_get(variables["params"]["inputs"])
    for t in range(11):
        gate, candidate = np.split(x[:, t] @ weights["kernel"] + weights["bias"], 2, axis=-1)
        z = 1 / (1 + np.exp(-gate))
        h = (1 - z) * h * ~first[:, t, None] + z * candidate
        np.testing.assert_allclose(outputs[:, t], h, atol=1e-5)
    np.testing.assert_allclose(last, h, atol=1e-5)


def test_a_window_may_be_the_whole_rollout_but_no_longer(counting):
    ppo, state = counting(Clock(), window=4)
    assert replayed(ppo, state, rollout_of(ppo, state))[0].valid.shape == (1, 4)
    with pytest.raises(pj.UsageError, match="window = 9 is longer than rollout_steps = 8"):
        small(memory="gru", window=9)
    with pytest.raises(pj.UsageError, match="no effect without memory"):
        pj.PPO(Clock(), small(window=4))


def test_every_step_gets_a_gradient_once_an_epoch_when_the_window_doesnt_divide():
    class OneBiasAStep(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return self.param("bias", nn.initializers.ones, (9, 1))[obs[:, 0].astype(int)]

    uses = []

    def spy(terms, hyper):
        @jax.custom_vjp
        def counted(x, step):
            return x

        def backward(step, weight):
            jax.debug.callback(lambda s, w: uses.extend(s[w != 0].tolist()), step, weight)
            return weight, None

        counted.defvjp(lambda x, step: (x, step), backward)
        return counted(-terms.log_prob, terms.advantage)

    def number_the_steps(rollout):
        return rollout.replace(reward=rollout.obs[..., 0], value=0 * rollout.value)

    config = small(
        1, num_envs=1, minibatches=3, epochs=2, memory="gru", window=3, network=OneBiasAStep(),
        objective=spy, postprocess=number_the_steps,
        normalize_obs=False, normalize_reward=False, normalize_advantage=False,
    )  # fmt: skip
    state, _ = pj.PPO(Clock(), config).train(KEY, pj.Hyper(gamma=0.0))
    jax.effects_barrier()
    assert sorted(uses[:8]) == sorted(uses[8:]) == list(range(8))
    moved = state.learners["agent"].params["actor_body"]["bias"][:, 0] != 1
    assert moved.tolist() == [True] * 8 + [False]


@pytest.mark.parametrize("kind", ["gru", "lstm", "mingru"])
def test_act_and_evaluate_carry_the_memory_that_training_does(kind):
    class PaysTheAction(Clock):
        action_space = Box(-1.0, 1.0, ())

        def step(self, key, time, action, params):
            time, outcome = super().step(key, time, action, params)
            return time, outcome._replace(reward=action)

    ppo = pj.PPO(PaysTheAction(max_steps=8), small(memory=kind))
    state = ppo.init(KEY)
    policy, rollout, carry, actions = ppo.policy(state), rollout_of(ppo, state), None, []
    for obs, value in zip(rollout.obs[:, 0], rollout.value[:, 0], strict=True):
        assert policy.value(obs, carry) == pytest.approx(value, abs=1e-5)
        action, carry = policy.act(obs, carry)
        actions.append(action)
    np.testing.assert_allclose(actions, rollout.distribution.parts[0].mean[:, 0, 0], atol=1e-7)
    np.testing.assert_allclose(ppo.evaluate(state, KEY, episodes=2), sum(actions), atol=1e-6)
    assert policy.act(obs)[0] != actions[-1]


def test_without_memory_the_carry_is_empty():
    ppo = pj.PPO(Noise(), small())
    assert not jax.tree.leaves(jax.eval_shape(ppo.init, KEY).carries)

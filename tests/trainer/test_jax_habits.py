"""The trainer behaves as JAX users expect of a pure function."""

import gc
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete, Tuple
from helpers import KEY, ROOT, AsAgents, Clock, Noise, assert_same, small

import purejaxppo as pj
from purejaxppo.kernels.target import compiling_for


@pytest.mark.parametrize("settings", [{}, {"memory": "gru"}, {"memory": "mingru"}])
def test_a_policy_has_forward_and_second_derivatives(settings):
    ppo = pj.PPO(Noise(Box(-1.0, 1.0, (3,)), Box(-1.0, 1.0, (2,))), small(**settings))
    policy, obs = ppo.policy(ppo.init(KEY)), jnp.array([0.3, -0.2, 0.5])
    assert_same(*(f(lambda x: policy.act(x)[0])(obs) for f in (jax.jacfwd, jax.jacrev)), 1e-6)
    slope, nudges = jax.grad(policy.value), 0.01 * np.eye(3, dtype=np.float32)
    differences = [(slope(obs + nudge) - slope(obs - nudge)) / 0.02 for nudge in nudges]
    np.testing.assert_allclose(jax.hessian(policy.value)(obs), differences, atol=2e-3)


def test_training_has_forward_and_reverse_derivatives():
    ppo = pj.PPO(Noise(), small(1, optimizer="sgd", epochs=1))

    def final_value(lr):
        return ppo.policy(ppo.train(KEY, pj.Hyper(lr=lr))[0]).value(jnp.full(3, 95.0))

    with compiling_for("cpu"):
        forward, reverse = (float(jax.jit(f(final_value))(0.01)) for f in (jax.jacfwd, jax.grad))
    assert forward != 0
    assert forward == pytest.approx(reverse, rel=1e-3)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_trainer_can_be_built_inside_jit(env):
    def start(key):
        return pj.PPO(env, small()).init(key).learners

    assert_same(jax.jit(start)(KEY), start(KEY), 1e-6)
    traced = jax.eval_shape(lambda key: pj.PPO(env, small()).train(key)[1], KEY)
    assert traced["entropy"].shape == (2,)


def test_train_compiles_once_and_its_program_goes_with_the_trainer(compilations):
    """Linux ends a process that holds a hundred such programs, for their memory mappings."""

    def programs():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    ppo = pj.PPO(Clock(), small(1))
    ppo.train(KEY)
    compilations.clear()
    ppo.train(jax.random.key(1), pj.Hyper(lr=0.5))
    assert not compilations
    held = programs()
    del ppo
    assert programs() == held - 2  # `init` and `train`


@pytest.mark.slow
def test_a_policy_and_a_hyper_can_be_sent_to_another_process():
    config = small(objective=lambda terms, hyper: -terms.ratio, memory="gru")
    lone, several = pj.PPO(Noise(), config), pj.PPO(AsAgents(a=Noise(), b=Noise()), config)
    policy, joint = (ppo.policy(ppo.init(KEY)) for ppo in (lone, several))
    script = """
import pickle, sys, jax
hyper, (policy, joint), obs = (pickle.load(sys.stdin.buffer) for _ in range(3))
value = jax.jit(lambda policy, hyper: hyper.lr * policy.value(obs))(policy, hyper)
print(float(value), float(joint["b"].value(obs)))
"""
    obs = np.float32([91, 95, 108])
    sent = b"".join(map(pickle.dumps, [pj.Hyper(lr=0.5), (policy, joint), obs]))
    printed = subprocess.check_output([sys.executable, "-c", script], input=sent, cwd=ROOT)
    expected = [0.5 * policy.value(obs), joint["b"].value(obs)]
    np.testing.assert_allclose([*map(float, printed.split())], expected, rtol=1e-5)


class HealthyClock(Clock):
    """`Clock` itself holds a NaN, to show when it is asked to."""

    def step(self, key, time, action, params):
        return time + 1, pj.TimeStep(jnp.full(1, time + 1.0), 1.0, False)


def test_debug_nans_passes_a_healthy_run_also_operation_by_operation():
    config = small(1, rollout_steps=2, epochs=1, minibatches=1, anneal_lr=False)
    ppo = pj.PPO(HealthyClock(max_steps=3), config)
    assert np.isnan(ppo.train(KEY)[1]["episode_return"]).all()
    with jax.debug_nans(True):
        state, metrics = ppo.train(KEY)
        assert metrics["episodes"] == metrics["episode_return"] == 0
        with jax.disable_jit():
            assert ppo.step(state)[1]["episode_return"] == 3
            assert ppo.evaluate(state, KEY, episodes=2).tolist() == [3, 3]


def test_debug_nans_finds_a_users_own():
    class Faulty(HealthyClock):
        def step(self, key, time, action, params):
            time, result = super().step(key, time, action, params)
            return time, result._replace(reward=jnp.arccos(1.0 * time))

    ppo = pj.PPO(Faulty(), small(1))
    state = ppo.init(KEY)
    assert ppo.step(state)[1]["nonfinite_steps"] > 0
    with jax.debug_nans(True):
        with pytest.raises(FloatingPointError):
            ppo.step(state)
        with jax.disable_jit(), pytest.raises(FloatingPointError, match="acos"):
            ppo.step(state)


MIXED = Noise(
    Dict(
        real=Box(-1.0, 1.0, (2, 3)),
        cells=MultiDiscrete([2, 3]),
        image=Box(0, 255, (6, 6, 3), np.uint8),
        critic=Box(0.0, 1.0, (2,)),
        action_mask=MultiBinary(5),
    ),
    Tuple([MultiDiscrete([2, 3], start=[1, 1]), Box(-2.0, 3.0, (2,))]),
)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (MIXED, {"layer_norm": True, "objective": "clip_kl", "stagger": True, "reset_pool": 2}),
        (AsAgents(a=Noise(), b=Noise()), {"central_critic": True, "memory": "mingru"}),
        ("CartPole-v1", {"memory": "lstm", "compute_dtype": "bfloat16"}),
    ],
)
def test_nothing_relies_on_rank_promotion(env, settings):
    def everything(key):
        ppo = pj.PPO(env, small(**settings))
        state, _ = ppo.train(key)
        obs = jax.tree.map(lambda x: x[0], state.episodes.obs)
        action = ppo.policy(state).act(obs.get("agent", obs), key=key)[0]
        return ppo.evaluate(state, key, episodes=3), action

    with jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(jax.vmap(everything), KEY[None])[0].shape == (1, 3)


def test_the_types_that_users_hold_are_exported():
    held = []
    ppo = pj.PPO(Noise(), small(postprocess=lambda rollout: held.append(rollout) or rollout))
    state = jax.eval_shape(ppo.train, KEY)[0]
    assert isinstance(held[0], pj.Rollout)
    assert isinstance(state, pj.TrainState)
    assert isinstance(jax.eval_shape(ppo.policy, state), pj.Policy)

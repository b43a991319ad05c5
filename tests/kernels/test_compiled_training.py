"""Training through the compiler, against training in plain JAX."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers import KEY, AsAgents, Clock, Noise, assert_same, small, unoptimised

import purejaxppo as pj
from purejaxppo.environments import spaces
from purejaxppo.environments.registry import vectorise
from purejaxppo.environments.vector import strongly_typed
from purejaxppo.kernels import rows, target
from purejaxppo.runner.placement import Placement


class Residual(nn.Module):
    @nn.compact
    def __call__(self, obs):
        x = nn.Dense(20)(obs)
        return x + nn.Dense(20)(nn.gelu(nn.RMSNorm()(x)))


class Chain:
    """A user's own physics: beads on springs, of which the action pushes the last."""

    observation_space, action_space = Box(-9.0, 9.0, (12,)), Box(-1.0, 1.0, (3,))
    max_steps, default_params = 5, {"stiffness": 1.0}

    def reset(self, key, params):
        places = jax.random.normal(key, (4, 3))
        return (places, 0 * places), places.ravel()

    def step(self, key, state, action, params):
        def substep(_, state):
            places, speeds = state
            gaps = places[1:] - places[:-1]
            pull = params["stiffness"] * gaps * (1 - 1 / jnp.linalg.norm(gaps, axis=1)[:, None])
            speeds += 0.01 * jnp.concatenate([pull, action[None]]).at[1:].add(-pull)
            return places + 0.01 * speeds, speeds

        places, speeds = jax.lax.fori_loop(0, 24, substep, state)
        return (places, speeds), pj.TimeStep(places.ravel(), -places[-1] @ places[-1], False)


def traced_training(env, **settings):
    """The trace of an iteration and an evaluation, and the state to start them from."""

    def train(state):
        state, metrics = trainer.step(state)
        return state.learners, metrics, trainer.evaluate(state, KEY, episodes=3, max_steps=9)

    settings = {"num_envs": 20, "optimizer": "sgd", "hidden": (18, 12)} | settings
    if settings.get("algorithm") == "sac":
        trainer = pj.Trainer(env, pj.Config(rollout_steps=2, learning_starts=0, **settings))
    else:
        trainer = pj.Trainer(env, small(**settings))
    with unoptimised():
        state = trainer.init(KEY, pj.Hyper(lr=0.03))
    with target.compiling_for("cpu"):
        return jax.jit(train).trace(state), state


def trained(env, **settings):
    """What an iteration and an evaluation give, and what the compiler did with them."""
    traced, state = traced_training(env, **settings)
    return traced.lower().compile()(state), rows.outcomes(traced.jaxpr)


@unoptimised()
def trained_in_plain_jax(env, **settings):
    results, outcomes = trained(env, kernels="plain", **settings)
    assert outcomes == set()
    return results


def declined(outcomes):
    return {name: reason for name, reason in outcomes if reason != rows.COMPILED}


BOX = Noise(action_space=Box(-3.0, 9.0, (2,)))
CASES = {
    "masks": (Noise(Dict(x=Discrete(4), action_mask=MultiBinary(3))), {"layer_norm": True}),
    "grid": ("Breakout-MinAtar", {"encoder": "flatten", "activation": "relu"}),
    "cnn": ("SpaceInvaders-MinAtar", {"reset_pool": 3}),
    "gru": (BOX, {"memory": "gru", "memory_size": 12, "distribution": "tanh_normal"}),
    "lstm": (Noise(), {"memory": "lstm", "memory_size": 20, "num_envs": 4}),
    "transformer": (Noise(), {"memory": "transformer", "memory_size": 8, "window": 4}),
    "own module": (BOX, {"network": Residual, "optimizer": "adam", "kl_lr": True}),
    "agents": (AsAgents(a=Noise(), b=Noise()), {"policy_of": "shared", "central_critic": True}),
    "extension": ("CartPole-v1", {"extensions": ["rnd"]}),
    "pqn": ("Acrobot-v1", {"algorithm": "pqn"}),
    "sac": ("Pendulum-v1", {"algorithm": "sac", "buffer_size": 200, "batch_size": 37}),
}


@pytest.mark.parametrize("case", CASES)
def test_all_of_it_is_compiled_and_learns_what_plain_jax_learns(case):
    env, settings = CASES[case]
    found, outcomes = trained(env, **settings)
    assert {"the rollout", "the gradient", "the optimiser", "evaluation"} <= dict(outcomes).keys()
    assert declined(outcomes) == {}
    assert_same(found, trained_in_plain_jax(env, **settings), 2e-4)


def test_a_loss_that_mixes_rows_takes_plain_jax_and_keeps_its_meaning():
    def centred(terms, hyper):
        return -terms.ratio * (terms.advantage - terms.advantage.max())

    found, outcomes = trained(Noise(), objective=centred)
    assert declined(outcomes) == {"the gradient": "reduce_max mixes rows"}
    assert_same(found, trained_in_plain_jax(Noise(), objective=centred), 2e-4)


def test_a_step_with_a_check_that_never_fires_trains_and_acting_is_still_compiled():
    equinox = pytest.importorskip("equinox")

    class Checked(Clock):
        def step(self, key, time, action, params):
            def substep(_, time):
                return equinox.error_if(time, time < 0, "It fired.")

            return super().step(key, jax.lax.fori_loop(0, 2, substep, time), action, params)

    found, outcomes = trained(Checked(max_steps=3))
    assert "the environment's step" in declined(outcomes)
    assert ("acting", rows.COMPILED) in outcomes
    with unoptimised():
        expected, _ = trained(Clock(max_steps=3))
    assert_same(found, expected, 1e-4)


def test_a_step_with_effects_has_them_once_for_each_environment():
    class Counting(Clock):
        def step(self, key, time, action, params):
            jax.debug.callback(calls.append, action)
            return super().step(key, time, action, params)

    calls = []
    ppo = pj.PPO(Counting(), small(num_envs=6, rollout_steps=2))
    jax.block_until_ready(ppo.step(ppo.init(KEY)))
    jax.effects_barrier()
    assert len(calls) == 12


def test_the_environment_stays_in_jax_if_asked():
    traced, _ = traced_training(Chain(), physics="vmap")
    names = [name for name, _ in rows.outcomes(traced.jaxpr)]
    assert "the gradient" in names
    assert not any("environment" in name or "rollout" in name for name in names)
    assert pj.Config(physics="lanes").physics == "auto"


@pytest.mark.parametrize(("members", "devices"), [(2, 1), (1, 2)])
def test_randomised_physics_is_the_same_for_seeds_and_across_devices(members, devices):
    def train(kernels):
        settings = {"num_envs": 132, "optimizer": "sgd", "randomize": {"stiffness": "0.5..2.0"}}
        ppo = pj.PPO(Chain(), small(kernels=kernels, **settings))
        placement = Placement(ppo, members, jax.devices()[:devices])
        assert placement.mesh.size == devices
        given = jax.tree.map(lambda x: np.full(members, x), (pj.Hyper(), Chain.default_params))
        with target.compiling_for("cpu"):
            with unoptimised():
                state = placement.init(np.arange(members, dtype="I"), *given)
            state, *_ = placement.advance(state, 1)
        return state.learners, state.episodes

    with unoptimised():
        expected = train("plain")
    assert_same(train("auto"), expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("brax/hopper", {}),
        ("brax/inverted_pendulum", {"backend": "spring"}),
        ("playground/CartpoleBalance", {}),
        ("jaxmarl/MPE_simple_tag_v3", {}),
    ],
)
def test_real_physics_is_compiled_and_steps_alike(name, options):
    def two_steps(compiles):
        def play():
            state, _ = envs.reset(KEY, params, 12)
            actions = jax.tree.map(lambda x: x + 1, spaces.zeros(envs.action_spaces, (12,)))
            return jax.lax.scan(lambda s, _: envs.step(KEY, s, actions, params), state, length=2)

        with (
            target.compiling_for("cpu"),
            target.choosing(compiles=compiles, compiles_environment=True),
        ):
            traced = jax.jit(play).trace()
        return traced.lower().compile()(), rows.outcomes(traced.jaxpr)

    envs = vectorise(pj.make(name, **options))
    params = strongly_typed(envs.default_params)
    found, outcomes = two_steps(True)
    assert [outcome for _, outcome in outcomes] == [rows.COMPILED] * 2
    with unoptimised():
        expected, _ = two_steps(False)
    assert_same(found, expected, 2e-3)

import subprocess
import sys

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from helpers import KEY, rollout_of, small

import purejaxppo as pj
from purejaxppo.environments.registry import adapt

OFFLINE = [name for name in gymnax.registered_envs if name != "MNISTBandit-bsuite"]


@pytest.mark.parametrize("name", OFFLINE)
def test_every_environment_traces_and_keeps_its_types(name):
    ppo = pj.PPO(name, small())
    state = jax.eval_shape(ppo.init, KEY)
    assert jax.eval_shape(ppo.step, state)[0] == state
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(state))
    assert jax.eval_shape(lambda s: ppo.evaluate(s, KEY, episodes=3), state).shape == (3,)


@pytest.mark.parametrize("name", ["UmbrellaChain-bsuite", "FourRooms-misc", "Reacher-misc"])
def test_environments_with_odd_types_train(name):
    _, metrics = pj.PPO(name, small()).train(KEY)
    assert np.isfinite(metrics["value_loss"]).all()
    assert not metrics["nonfinite_steps"].any()


def test_the_time_limit_truncates_and_may_differ_between_members():
    ppo = pj.PPO("Pendulum-v1", small(1, rollout_steps=6))
    limited = ppo.env.default_params.replace(max_steps_in_episode=3)
    rollout = rollout_of(ppo, ppo.init(KEY, env_params=limited))
    assert rollout.truncated[:, 0].tolist() == [0, 0, 1, 0, 0, 1]
    assert not rollout.terminated.any()
    run = pj.run(ppo, sweep={"env_params.max_steps_in_episode": [2, 3]})
    assert run.metrics.episode_length.tolist() == [2, 3]


def test_cartpoles_mass_has_effect_and_its_default_physics_are_gymnaxs():
    env = pj.make("CartPole-v1")
    state, _ = env.reset(KEY, env.default_params)
    usual = env.step(KEY, state, 1, env.default_params)[1].obs
    heavy = env.step(KEY, state, 1, env.default_params.replace(masscart=10.0))[1].obs
    np.testing.assert_allclose(
        usual, env.unwrapped.step(KEY, state, 1, env.default_params)[0], 1e-6
    )
    assert heavy[1] - state.x_dot == pytest.approx(float(usual[1] - state.x_dot) / 10, rel=0.05)


def test_instances_and_options_are_accepted():
    env, params = gymnax.make("CartPole-v1")
    assert pj.PPO(env).env.max_steps == 500
    assert pj.PPO((env, params.replace(max_steps_in_episode=7))).env.max_steps == 7
    assert pj.make("DeepSea-bsuite", size=5).observation_space.shape == (5, 5)
    with pytest.raises(pj.UsageError, match="Did you mean 'gravity'"):
        pj.make("CartPole-v1", gravty=1)
    with pytest.raises(pj.UsageError, match="gravity = ''"):
        pj.make("CartPole-v1", gravity="")


def test_a_parameter_that_sets_the_action_space_must_be_an_option():
    assert pj.make("Pendulum-v1", max_torque=8).action_space.high == 8
    with pytest.raises(pj.UsageError, match="Use env_options"):
        pj.run("Pendulum-v1", sweep={"env_params.max_torque": [2, 8]})


def test_seaborn_waits_until_it_is_used():
    script = """
import sys, purejaxppo as pj
pj.make("Pong-misc")
print("seaborn.palettes" in sys.modules)
import seaborn
print(len(seaborn.color_palette(n_colors=3)))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["False", "3"]


@struct.dataclass
class State:
    time: int


@struct.dataclass
class Params:
    max_steps_in_episode: int = 3
    ends_at: int = -1


class Counts:
    default_params = Params()

    def reset_env(self, key, params):
        return jnp.zeros(1), State(0)

    def step_env(self, key, state, action, params):
        time = state.time + 1
        done = (time == params.ends_at) | (time >= params.max_steps_in_episode)
        info = {"discount": 1.0 - done, "progress": {"time": time}, "key": key, "state": state}
        return jnp.full(1, time, float), State(time), 1.0, done, info

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 9, (1,))


class Subclass(Counts, environment.Environment):
    """Inherits `step`, and folds the time limit into `done` as older code does."""


class FiveValues(Counts):
    def reset(self, key, params):
        return self.reset_env(key, params)

    def step(self, key, state, action, params):
        obs, state, reward, done, info = self.step_env(key, state, action, params)
        return obs * (1 - done), State(state.time * (1 - done)), reward, done, info


class SixValues(FiveValues):
    def step(self, key, state, action, params):
        final, after, *_ = self.step_env(key, state, action, params)
        obs, state, reward, _, info = super().step(key, state, action, params)
        ends = after.time == params.ends_at, after.time >= params.max_steps_in_episode
        return obs, state, reward, *ends, info | {"final_observation": final}


@pytest.mark.parametrize("kind", [Subclass, FiveValues, SixValues])
def test_third_party_environments_keep_the_two_ends_apart(kind):
    ppo = pj.PPO(kind(), small(rollout_steps=4))
    timed_out = rollout_of(ppo)
    assert timed_out.obs[:, 0, 0].tolist() == [0, 1, 2, 0]
    assert timed_out.next_obs[:, 0, 0].tolist() == [1, 2, 3, 1]
    assert timed_out.truncated[:, 0].tolist() == [0, 0, 1, 0]
    assert not timed_out.terminated.any()

    ended = rollout_of(ppo, ppo.init(KEY, env_params=Params(ends_at=2)))
    assert ended.terminated[:, 0].tolist() == [0, 1, 0, 1]
    assert not ended.truncated.any()


@pytest.mark.parametrize("kind", [Subclass, FiveValues, SixValues])
def test_info_keeps_the_environments_own_numbers_alone(kind):
    env = adapt(kind())
    assert env.step(KEY, State(1), 0, Params())[1].info == {"progress": {"time": 2}}


def test_cartpole_has_no_info():
    assert pj.PPO("CartPole-v1").envs.info_types == {}


def test_a_limit_of_one_that_is_only_inherited_is_refused():
    @struct.dataclass
    class Params(environment.EnvParams):
        length: int = 50

    class Long(environment.Environment):
        default_params = Params()

        def observation_space(self, params):
            return spaces.Box(0, 50, (1,))

        def action_space(self, params):
            return spaces.Discrete(2)

        def reset_env(self, key, params):
            return jnp.zeros(1), environment.EnvState(0)

        def step_env(self, key, state, action, params):
            time = state.time + 1
            return jnp.full(1, 1.0 * time), state.replace(time=time), 1.0, time >= params.length, {}

    with pytest.raises(pj.UsageError, match="inherits max_steps_in_episode = 1"):
        pj.check_env(Long())
    for params in (Params(max_steps_in_episode=50), Params(length=1)):
        pj.check_env((Long(), params), steps=2)

"""Delay, repeats, noise and history, in JAX and on the host, beside plain Python."""

from collections import deque
from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import KEY, ROOT, AsAgents, Clock, Noise, assert_same, sample, small

import purejaxppo as pj
from purejaxppo.environments import episodes, spaces
from purejaxppo.trainer.wrapped_envs import wrapped

LIMIT = 7


class Echo:
    """Shows the time and the action that arrived, and pays that action. Action 3 terminates."""

    observation_space, action_space = gym.Box(0.0, 9.0, (2,)), gym.Discrete(4)
    max_steps, default_params = LIMIT, None

    def reset(self, key, params):
        return 0, jnp.zeros(2)

    def step(self, key, time, action, params):
        obs = jnp.array([time + 1, action], jnp.float32)
        return time + 1, pj.TimeStep(obs, action, action == 3, info={"time": time + 1})


class HostEcho(gymnasium.Env):
    observation_space, action_space = Echo.observation_space, Echo.action_space

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time += 1
        ends = bool(action == 3), self.time == LIMIT
        return np.float32([self.time, action]), float(action), *ends, {"time": self.time}


def play(env, actions, **settings):
    """The first observations, then by step, each agent's outcome and the sums of `info`."""
    count = jax.tree.leaves(actions)[0].shape[1]
    ppo = pj.PPO(env, small(num_envs=count, **settings))
    envs, params = wrapped(ppo.envs, ppo.teams), ppo.envs.default_params

    def step(before, given):
        action, (step_key, reset_key) = given
        stepped, outcomes = episodes.step(envs, before, action, step_key, params)
        after = episodes.restart(envs, stepped, lambda: envs.reset(reset_key, params, count))
        return after, (before.obs, outcomes, stepped.info_sums)

    def played():
        keys = jax.random.split(KEY, (len(jax.tree.leaves(actions)[0]), 2))
        return jax.lax.scan(step, episodes.begin(envs, KEY, params, count), (actions, keys))[1]

    found = jax.device_get(jax.jit(played)())
    ppo.envs.release_all()
    return found


def by_hand(actions, delay, repeats, history):
    """For each action: what was seen before and after, the reward, the endings, and `info`."""
    env, is_over = HostEcho(), True
    for action in actions:
        if is_over:
            queue, times = deque([0] * delay), []
            frames = deque([(env.reset()[0], 0)] * history, history)
        before, total = list(frames), 0.0
        for _ in range(repeats):
            queue.append(action)
            obs, reward, terminated, truncated, info = env.step(queue.popleft())
            total, is_over = total + reward, terminated or truncated
            times.append(info["time"])
            if is_over:
                break
        frames.append((obs, action))
        seen = [
            {"observed": np.ravel([x for x, _ in each]), "past_actions": [x for _, x in each]}
            for each in (before, frames)
        ]
        yield *seen, total, terminated, truncated and not terminated, times[-1], sum(times)


def vector_of(mode):
    return lambda: SyncVectorEnv([HostEcho] * 3, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "repeats"),
    [(Echo(), 1), (Echo(), 3), (HostEcho, 3), *((vector_of(mode), 3) for mode in AutoresetMode)],
)
def test_delayed_and_repeated_actions_and_their_history_are_as_by_hand(env, repeats):
    actions = np.random.default_rng(0).choice(4, (16, 3), p=[0.3, 0.3, 0.25, 0.15]).astype(np.int32)
    obs, outcomes, sums = play(
        env, {"agent": actions}, action_delay=2, action_repeat=repeats, history=3
    )
    own = outcomes["agent"]
    assert own.valid.all() and own.terminated.any() and own.truncated.any()
    ours = obs["agent"], own.next_obs, own.reward, own.terminated, own.truncated
    ours = (*ours, own.info["time"], sums["time"])
    for row in range(3):
        for step, expected in enumerate(by_hand(actions[:, row], 2, repeats, 3)):
            found = jax.tree.map(lambda x: x[step, row], ours)  # noqa: B023
            np.testing.assert_equal(found, expected)


def test_on_envpool_a_repeated_action_pays_for_each_step_of_a_whole_episode():
    pushes = {"agent": np.ones((8, 3), np.int32)}
    own = play("envpool/CartPole-v1", pushes, action_repeat=4)[1]["agent"]
    assert own.valid.all() and own.finished.sum() >= 6
    assert set(own.episode_return[own.finished]) <= {8, 9, 10, 11}  # the pole falls that soon


def test_an_agent_that_leaves_during_a_repeat_keeps_its_last_observation_and_earns_no_more():
    env = AsAgents(early=Clock(ends_at=2), late=Clock(ends_at=5))
    actions = dict.fromkeys(env.agents, np.zeros((3, 1), np.int32))
    _, outcomes, _ = play(env, actions, action_repeat=3)
    assert outcomes["early"].reward.ravel().tolist() == [2, 0, 2]
    assert outcomes["late"].reward.ravel().tolist() == [3, 2, 3]
    assert outcomes["early"].next_obs[0].item() == 2
    assert outcomes["late"].terminated.ravel().tolist() == [False, True, False]


@pytest.mark.parametrize("env", [Echo(), HostEcho])
def test_each_episode_draws_its_own_delay(env):
    _, outcomes, _ = play(env, {"agent": np.ones((2 * LIMIT, 64), np.int32)}, action_delay="1..3")
    delays = LIMIT - outcomes["agent"].reward.reshape(2, LIMIT, 64).sum(1)
    assert set(delays[0]) == set(delays[1]) == {1, 2, 3}
    assert (delays[0] != delays[1]).mean() > 0.4


class Still:
    """Always shows zeros, and pays the action that arrives."""

    observation_space = gym.Dict(
        arm=gym.Dict(angle=gym.Box(-1.0, 1.0, (2,)), speed=gym.Box(-1.0, 1.0, (200,))),
        clock=gym.Box(-1.0, 1.0, ()),
        critic=gym.Box(-1.0, 1.0, (1,)),
        picture=gym.Box(0, 255, (5, 5), np.uint8),
    )
    action_space, max_steps, default_params = gym.Box(2.0, 8.0, ()), 2, None

    def reset(self, key, params):
        return None, spaces.zeros(spaces.as_tree(self.observation_space, ""))

    def step(self, key, state, action, params):
        return None, pj.TimeStep(self.reset(key, params)[1], action, False)


def test_noise_differs_by_part_element_and_episode_and_spares_the_critic():
    noise = {"arm": "0.1..1", "arm.angle": [0.5, 0.0], "picture": 20}
    actions = {"agent": np.full((4, 256), 7, np.float32)}
    obs, outcomes, _ = play(Still(), actions, obs_noise=noise, action_delay=1)
    obs = obs["agent"]
    np.testing.assert_allclose(obs["arm"]["angle"].std((0, 1)), [0.5, 0], rtol=0.1)
    assert not obs["clock"].any() and not obs["critic"].any()
    assert obs["picture"].mean() == pytest.approx(20 / np.sqrt(2 * np.pi), rel=0.05)  # clipped at 0
    stds = obs["arm"]["speed"].std(-1)
    assert 0.08 < stds.min() < 0.15 and 0.9 < stds.max() < 1.2
    assert np.corrcoef(stds[0], stds[1])[0, 1] > 0.9 > 0.2 > np.corrcoef(stds[1], stds[2])[0, 1]
    assert outcomes["agent"].reward[:, 0].tolist() == [5, 7, 5, 7]  # first, the middle of the Box


@pytest.mark.parametrize(
    ("space", "stacked", "encoder"),
    [
        (gym.Box(0, 255, (12,), np.uint8), (60,), "flatten"),
        (gym.Box(0, 255, (6, 8), np.uint8), (6, 8, 5), "cnn_channels_last"),
        (gym.Box(0.0, 1.0, (6, 8, 3)), (6, 8, 15), "cnn_channels_last"),
        (gym.Box(0.0, 1.0, (3, 8, 8)), (15, 8, 8), "cnn_channels_first"),
        (gym.Discrete(3, start=1), (5,), "one_hot"),
    ],
)
def test_a_history_is_read_as_one_observation_would_be(space, stacked, encoder):
    model = pj.PPO(Noise(space), small(history=5)).teams["agent"].model
    assert (model.obs_space.shape, model.plan[""]) == (stacked, encoder)
    first, second = (sample(jax.random.key(i), space) for i in range(2))
    past = model.history.push(model.history.begin(first), None, second)
    assert_same(model.history.newest(model.history.shown(past, second)), second)


def test_without_these_settings_nothing_is_wrapped():
    ppo = pj.PPO(Echo(), small(history=1, action_repeat=1, action_delay=[0], obs_noise=0))
    assert wrapped(ppo.envs, ppo.teams) is ppo.envs


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Echo(), {"action_delay": "-1..2"}, "within 0..1024"),
        (Echo(), {"action_delay": [1, 0.5]}, "a whole number"),
        (Echo(), {"obs_noise": [0.1, -1]}, "at least 0"),
        (Echo(), {"obs_noise": [0.1, 0.2, 0.3]}, "a number for each element"),
        (Still(), {"obs_noise": {"arm.sped": 1}}, "Did you mean 'arm.speed'"),
        (Noise(gym.Discrete(3)), {"obs_noise": 1}, "needs a Box"),
        (f"{ROOT}/envs/nim.py:Nim", {"action_delay": 1}, "illegal moves"),
        (partial(gymnasium.make_vec, "CartPole-v1", 4), {"action_repeat": 2}, "single copies"),
    ],
)
def test_what_cant_work_is_refused(env, settings, message):
    with pytest.raises(pj.UsageError, match=message):
        pj.PPO(env, small(**settings))

"""Gymnasium environments that the tests of simulators on the host share."""

import gymnasium
import jax
import numpy as np
from gymnasium import spaces
from helpers import KEY, small

import purejaxppo as pj
from purejaxppo.environments import episodes
from purejaxppo.trainer.guards import step_guard


class Counter(gymnasium.Env):
    """Shows the time and pays the action. Action 2 terminates, and step 4 truncates."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), self.info(False)

    def step(self, action):
        self.time += 1
        ends = bool(action == 2), self.time == 4
        return self.observe(), float(action), *ends, self.info(any(ends))

    def observe(self):
        return np.array([self.time], np.float32)

    def info(self, has_ended):
        return {}


def counting_instances(base=Counter):
    class Counted(base):
        open = most = 0

        def __init__(self):
            Counted.open += 1
            Counted.most = max(Counted.most, Counted.open)

        def close(self):
            Counted.open -= 1

    return Counted


def play(env, actions):
    """Our seeds and first observations, then each step's outcome and the observations after it."""
    envs = pj.PPO(env, small(num_envs=actions.shape[1])).envs

    def step(before, action):
        stepped, outcomes = episodes.step(envs, before, {"agent": action}, KEY, None, step_guard())
        after = episodes.restart(envs, stepped, None)
        return after, (outcomes["agent"], after.obs["agent"])

    first = episodes.begin(envs, KEY, None, actions.shape[1])
    _, steps = jax.device_get(jax.lax.scan(step, first, actions))
    envs.release_all()
    seeds = [int(first.env_state[2]) + row for row in range(actions.shape[1])]
    return seeds, jax.device_get(first.obs["agent"]), *steps


def assert_same_play(ours, actions, build):
    """Each row beside the library's own `build(seed) -> (env, obs)`, which is reset by hand."""
    seeds, first, outcomes, following = ours
    for row, seed in enumerate(seeds):
        env, obs = build(seed)
        np.testing.assert_allclose(first[row], obs, 1e-6)
        for time in np.flatnonzero(outcomes.valid[:, row]):
            obs, reward, terminated, truncated, _ = env.step(actions[time, row])
            np.testing.assert_allclose(outcomes.next_obs[time, row], obs, 1e-6)
            np.testing.assert_allclose(outcomes.reward[time, row], reward, 1e-6)
            assert outcomes.terminated[time, row] == terminated
            assert outcomes.truncated[time, row] == (truncated and not terminated)
            if terminated or truncated:
                obs, _ = env.reset()
                time += time + 1 < len(actions) and not outcomes.valid[time + 1, row]
            if time + 1 < len(actions):
                np.testing.assert_allclose(following[time, row], obs, 1e-6)


def seeded(build):
    def begin(seed):
        env = build()
        return env, env.reset(seed=seed)[0]

    return begin


class OneRow:
    """A vector of one environment as that environment."""

    def __init__(self, envs):
        self.envs = envs

    def step(self, action):
        *results, info = self.envs.step(np.array([action]))
        return *(x[0] for x in results), info

    def reset(self, **how):
        obs, info = self.envs.reset(**how)
        return obs[0], info

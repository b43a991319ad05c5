"""The environments that the runs in `stored` name. Changing one would change their results."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

import purejaxppo as pj


class Signal:
    """Shows a drawn number as a vector, and pays for the action that matches its sign."""

    observation_space = spaces.Box(-5.0, 5.0, (2,))
    action_space = spaces.Discrete(2)
    max_steps = 5
    default_params = {"prize": 1.0}

    def reset(self, key, params):
        signal = jax.random.uniform(key, minval=-1, maxval=1)
        return signal, self.observe(signal)

    def step(self, key, signal, action, params):
        reward = params["prize"] * self.score(signal, action)
        signal, obs = self.reset(key, params)
        return signal, pj.TimeStep(obs, reward, signal > 0.7)

    def observe(self, signal):
        return jnp.array([signal, 2 + signal**2])

    def score(self, signal, action):
        return action == (signal > 0)


class WholeNumbers(Signal):
    observation_space = spaces.Dict(
        {
            "cell": spaces.Discrete(4, start=1),
            "digits": spaces.MultiDiscrete([2, 3]),
            "flags": spaces.MultiBinary(2),
            "level": spaces.Box(0, 20, (1,), int),
        }
    )

    def observe(self, signal):
        level = (10 * signal + 10).astype(int)
        return {
            "cell": 1 + level // 6,
            "digits": level % jnp.array([2, 3]),
            "flags": signal > jnp.array([0.0, 0.5]),
            "level": level[None],
        }


class Pictures(Signal):
    observation_space = spaces.Box(0, 255, (6, 6, 2), "uint8")

    def observe(self, signal):
        return ((jnp.arange(72) * (10 * signal + 11).astype(int)) % 256).reshape(6, 6, 2)


class PictureAndParts(Signal):
    """Its goal's height is always 0."""

    observation_space = spaces.Dict(
        {
            "goal": spaces.Box(-1.0, 1.0, (2,)),
            "picture": spaces.Box(0, 255, (12, 12), "uint8"),
            "side": spaces.Discrete(2),
        }
    )

    def observe(self, signal):
        picture = ((jnp.arange(144) * (10 * signal + 11).astype(int)) % 256).reshape(12, 12)
        return {"goal": jnp.array([signal, 0]), "picture": picture, "side": 1 * (signal > 0)}


class Costly(Signal):
    def step(self, key, signal, action, params):
        signal, result = super().step(key, signal, action, params)
        return signal, result._replace(info={"cost": 1.0 * action})


class Real(Signal):
    action_space = spaces.Box(-2.0, 2.0, (2,))

    def score(self, signal, action):
        return -jnp.sum((action - signal) ** 2)


class MaskedAndReal(Signal):
    observation_space = spaces.Dict(
        {
            "seen": Signal.observation_space,
            "action_mask": spaces.Dict({"tool": spaces.MultiBinary(3)}),
        }
    )
    action_space = spaces.Dict({"push": spaces.Box(-2.0, 2.0, (2,)), "tool": spaces.Discrete(3)})

    def observe(self, signal):
        mask = jnp.array([signal > 0, signal < 0, True])
        return {"seen": super().observe(signal), "action_mask": {"tool": mask}}

    def score(self, signal, action):
        return (action["tool"] < 2) - jnp.sum((action["push"] - signal) ** 2)


class ThreeAgents(Signal):
    agents = ("left", "right", "judge")
    observation_space = dict.fromkeys(agents, Signal.observation_space)
    action_space = dict.fromkeys(agents, Signal.action_space)

    def observe(self, signal):
        return {agent: Signal().observe(signal / (i + 1)) for i, agent in enumerate(self.agents)}

    def score(self, signal, action):
        return sum(action[agent] == (signal > 0) for agent in self.agents) / 3

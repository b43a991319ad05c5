"""Adapters for the groups of JaxMARL environments that need more than its common interface."""

import copy
from typing import Any

import jax
import numpy as np
from gymnasium import spaces as gym_spaces

from purejaxppo.config import PyTree
from purejaxppo.environments.adapters.copies import without_wrappers
from purejaxppo.environments.adapters.jaxmarl import JaxMarlEnv
from purejaxppo.environments.adapters.repeats import step_with_info
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.spaces import Grid


class Overcooked(JaxMarlEnv):
    """The parameter `shaping` weights each cook's own reward for making progress with a soup."""

    render_fps = 6

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.default_params = {"shaping": 0.0}

    def step(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Take a step, and add each cook's reward for progress, weighted by `shaping`."""
        state, result = super().step(key, state, action, params)
        weight = (params or self.default_params)["shaping"]
        shaped = result.info["shaped_reward"]
        reward = {agent: result.reward[agent] + weight * shaped[agent] for agent in self.agents}
        info = {**result.info, "sparse_reward": result.reward}
        return state, result._replace(reward=reward, info=info)

    def space_of(self, example: PyTree) -> gym_spaces.Space:
        """The space of an observation like `example`. A kitchen's map is marked as a `Grid`."""
        if len(example.shape) == 3 and min(example.shape[:2]) > 3:
            return Grid(-np.inf, np.inf, example.shape, np.float32)
        return super().space_of(example)

    def render(self, state: PyTree, params: PyTree) -> Any:
        kitchen, _ = state
        view = self.unwrapped.agent_view_size
        if not hasattr(kitchen, "maze_map"):  # only the first version has it
            from jaxmarl.viz.overcooked_v2_visualizer import OvercookedV2Visualizer

            self._painter = getattr(self, "_painter", None) or OvercookedV2Visualizer()
            return self._painter._render_state(kitchen, view)
        from jaxmarl.viz.overcooked_visualizer import OvercookedVisualizer

        inside = slice(view - 2, 2 - view)  # the map is padded for the agents' view
        return OvercookedVisualizer._render_grid(
            kitchen.maze_map[inside, inside],
            agent_dir_idx=kitchen.agent_dir_idx,
            agent_inv=kitchen.agent_inv,
        )


class Smax(JaxMarlEnv):
    """StarCraft-like battles. A dead unit shares its team's rewards, so it stays to the end."""

    unlimited = None  # the battle's state tells how it ended

    def step(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Take a step. All agents terminate when one side is dead, and `info` says who won."""
        state, result = super().step(key, state, action, params)
        env_state, _ = state
        # With a scripted enemy, the state holds the battle's state and that enemy's memory.
        battle = getattr(env_state, "state", env_state)
        num_allies = self.unwrapped.num_allies
        allies_alive = battle.unit_alive[:num_allies].any()
        enemies_alive = battle.unit_alive[num_allies:].any()
        won = {}
        for i, agent in enumerate(self.agents):
            if i < num_allies:
                won[agent] = allies_alive & ~enemies_alive
            else:
                won[agent] = enemies_alive & ~allies_alive
        terminated = dict.fromkeys(self.agents, ~(allies_alive & enemies_alive))
        return state, result._replace(terminated=terminated, info={"won": won})


class MaBrax(JaxMarlEnv):
    """Multi-agent brax. It has brax's wrappers inside, and is stepped without the auto-reset."""

    def __init__(self, env: Any) -> None:
        from brax.envs.wrappers.training import AutoResetWrapper

        super().__init__(env)
        self._raw = copy.copy(env)
        self._raw.env = without_wrappers(env.env, AutoResetWrapper)

    def step(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        before, steps = state

        def next_state(env: Any, env_state: Any) -> Any:
            _, stepped, _, _, _ = env.step_env(key, env_state, action)
            return stepped

        after, info = step_with_info(self._raw, before, next_state)
        obs = self._raw.get_obs(after)
        truncated = after.info["truncation"] > 0
        terminated = (after.done > 0) & ~truncated
        return (after, steps + 1), TimeStep(obs, after.reward, terminated, truncated, info)


# By the name of the family's package within `jaxmarl.environments`.
FAMILIES = {"overcooked": Overcooked, "overcooked_v2": Overcooked, "smax": Smax, "mabrax": MaBrax}

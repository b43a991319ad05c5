"""A procedural maze, for level replay: `reset` makes a level from its key.

purejaxppo train experiments/examples/maze_levels.toml
"""

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from scipy.ndimage import binary_dilation

import purejaxppo as pj

SIZE = 7
SIGHT = 3  # cells in each direction
MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
MOST_WALLS = 0.4  # the share of the cells
HARD_LEVELS = 256
LEAST_DETOUR = 4  # of a hard level: the steps that its walls add to the shortest way


class State(NamedTuple):
    walls: jax.Array  # [SIZE, SIZE]
    position: jax.Array
    goal: jax.Array


class Maze:
    """Walk to the goal, which pays 1. The agent sees the walls near it, and where the goal lies.

    Walls are scattered at random, so in most levels the way is straight, and in some there is none.

    Args:
        levels: `"random"`, or `"hard"` for a fixed set in which the way leads round an obstacle.
    """

    observation_space = spaces.MultiBinary((2 * SIGHT + 1) ** 2 + 2 * (2 * SIZE - 1))
    action_space: spaces.Space = spaces.Discrete(len(MOVES))
    max_steps = 24
    default_params = None

    def __init__(self, levels: str = "random") -> None:
        if levels not in ("random", "hard"):
            raise pj.UsageError(f'levels = {levels!r} is not valid: use "random" or "hard".')
        self.held_out = hard_levels() if levels == "hard" else None

    def reset(self, key: jax.Array, params: None) -> tuple[State, jax.Array]:
        if self.held_out is None:
            state = _level(jax.random.uniform(key, (SIZE**2 + 3,)), jnp)
        else:
            chosen = jax.random.randint(key, (), 0, HARD_LEVELS)
            state = jax.tree.map(lambda x: jnp.asarray(x)[chosen], self.held_out)
        return state, self._observe(state)

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: None
    ) -> tuple[State, pj.TimeStep]:
        ahead = jnp.clip(state.position + jnp.asarray(MOVES)[action], 0, SIZE - 1)
        position = jnp.where(state.walls[ahead[0], ahead[1]], state.position, ahead)
        state, arrived = state._replace(position=position), (position == state.goal).all()
        return state, pj.TimeStep(self._observe(state), reward=arrived, terminated=arrived)

    def render(self, state: State, params: None) -> np.ndarray:
        image = np.where(state.walls[..., None], 60, 230).repeat(3, -1).astype(np.uint8)
        image[tuple(state.goal)] = 0, 158, 115
        image[tuple(state.position)] = 0, 114, 178
        return image

    def _observe(self, state: State) -> jax.Array:
        walls = jnp.pad(state.walls, SIGHT, constant_values=True)
        near = jax.lax.dynamic_slice(walls, state.position, (2 * SIGHT + 1,) * 2)
        offset = (state.goal - state.position)[:, None] >= jnp.arange(1 - SIZE, SIZE)[None]
        return jnp.concatenate([near.ravel(), offset.ravel()])


def _level(draws: Any, xp: Any) -> State:
    """From uniform numbers [..., SIZE² + 3], with `xp` as NumPy or JAX's."""
    cells = xp.arange(SIZE**2)
    start = (draws[..., -1] * len(cells)).astype("int32")
    goal = (start + 1 + (draws[..., -2] * (len(cells) - 1)).astype("int32")) % len(cells)
    is_free = (cells == start[..., None]) | (cells == goal[..., None])
    walls = (draws[..., :-3] < MOST_WALLS * draws[..., -3, None]) & ~is_free
    places = (xp.stack(divmod(cell, SIZE), -1) for cell in (start, goal))
    return State(walls.reshape(*start.shape, SIZE, SIZE), *places)


def shortest_ways(levels: State) -> np.ndarray:
    """The steps that each of a batch of levels takes, or infinity."""
    each, reached = np.arange(len(levels.walls)), np.zeros_like(levels.walls)
    reached[each, *levels.position.T] = True
    ways = np.full(len(each), np.inf)
    for steps in range(Maze.max_steps):
        ways = np.where(reached[each, *levels.goal.T], np.minimum(ways, steps), ways)
        reached = binary_dilation(reached, mask=~levels.walls, axes=(1, 2))
    return ways


@cache
def hard_levels() -> State:
    """They come from NumPy's generator, and so from no key that training could draw."""
    levels = _level(np.random.default_rng(0).random((100 * HARD_LEVELS, SIZE**2 + 3)), np)
    ways, straight = shortest_ways(levels), np.abs(levels.goal - levels.position).sum(1)
    is_hard = (ways >= straight + LEAST_DETOUR) & (ways <= Maze.max_steps // 2)
    return jax.tree.map(lambda x: x[is_hard][:HARD_LEVELS], levels)

"""Domain randomisation (Tobin et al. 2017, arXiv:1703.06907): parameters for each episode.

In this file, to *draw* is to choose at random.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import PyTree, UsageError, blaming, resolve
from purejaxppo.config.ranges import read_range
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.params import checked_changes, scale_to_range, with_parts
from purejaxppo.environments.spaces import named_parts
from purejaxppo.environments.vector import JaxVectorEnv, same_structure, strongly_typed

Randomizer = Callable[[jax.Array, PyTree], PyTree]  # from a key and parameters to new parameters
Sampler = Callable[[jax.Array], jax.Array]  # from a key to a value of one parameter


class RandomizedVectorEnv(JaxVectorEnv):
    """Environments that draw new parameters for each episode.

    An episode's state holds a seed, from which every step draws the same parameters again. The
    drawn values aren't stored. So a parameter that isn't drawn stays one array for all copies,
    and can still follow a schedule.

    Args:
        env: An environment written in JAX.
        randomize: By parameter, a range or a list of values. Or a function
            `f(key, params) -> params`, or a reference to one.
    """

    def __init__(self, env: Any, randomize: Any) -> None:
        self._setting = randomize
        params = getattr(env, "default_params", None)
        was_converted_by_adapter = False
        if isinstance(randomize, Mapping):
            samplers = {name: _sampler(name, entry, params) for name, entry in randomize.items()}
            self._randomize: Randomizer = partial(_draw_all, samplers)
            self._label = "randomize"
        else:
            function = resolve(randomize)
            adapter = _adapter_within(env, params)
            self._randomize = adapter.randomizer(function) if adapter else function
            self._label = f"randomize = {getattr(function, '__name__', 'a function')}"
            was_converted_by_adapter = self._randomize is not function
        # What an adapter draws for its library may have more entries than `params` has.
        if not was_converted_by_adapter:
            jax.eval_shape(
                lambda params: self._check_drawn_params(env, strongly_typed(params)), params
            )
        super().__init__(env)

    def copies_of(self, env: Any) -> "RandomizedVectorEnv":
        """Copies of another `env`, with the same randomisation as these."""
        return RandomizedVectorEnv(env, self._setting)

    def replaces(self, name: str) -> bool:
        """Whether randomisation overwrites this parameter, so that its own value has no effect."""
        if isinstance(self._setting, Mapping):
            return name in self._setting
        # A function can only be tried: change the parameter, and see whether the draws change.
        with jax.core.eval_context():
            params = strongly_typed(self.default_params)
            old = named_parts(params)[name]
            new = ~old if old.dtype == bool else 2 * old + 1
            seeds = jnp.arange(16, dtype=jnp.uint32).reshape(-1, 2)
            draw_for_each_seed = jax.vmap(self.drawn, in_axes=(0, None))
            before = draw_for_each_seed(seeds, params)
            after = draw_for_each_seed(seeds, with_parts(params, {name: new}))
            return all(jax.tree.leaves(jax.tree.map(np.array_equal, before, after)))

    def _checked_reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        """Reset one copy with new parameters, and put the seed that draws them in its state."""
        reset_key, seed = _key_and_seed(key)
        state, obs = super()._checked_reset(reset_key, self.drawn(seed, params))
        return (state, seed), obs

    def _checked_step(
        self, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Step one copy with its episode's parameters, drawn again from the seed in its state."""
        state, seed = state
        state, result = super()._checked_step(key, state, actions, self.drawn(seed, params))
        return (state, seed), result

    def as_users_see(self, values: dict[str, PyTree]) -> dict[str, PyTree]:
        """A call's arguments or results, by name, as the user's own `step` or `reset` has them.

        The seed is taken out of the state, and `params` are the ones that it draws.
        """
        shown = super().as_users_see(values)
        if "state" in shown:
            shown["state"], seed = shown["state"]
            if "params" in shown:
                shown["params"] = self.drawn(seed, shown["params"])
        elif "params" in shown:  # these are the arguments of a reset
            shown["key"], seed = _key_and_seed(shown["key"])
            shown["params"] = self.drawn(seed, shown["params"])
        return shown

    def drawn(self, seed: jax.Array, params: PyTree) -> PyTree:
        """The parameters of the episode with this `seed`, which has the shape [2]."""
        # Under `vmap`, the rbg generator would draw by the first copy's key alone.
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        # The containers are copied, since the user's function may change a dict in place.
        copy = jax.tree.map(lambda leaf: leaf, params)
        with blaming(self._label):
            return self._randomize(key, copy)

    def _check_drawn_params(self, env: Any, params: PyTree) -> None:
        """Raise an error if randomisation changes the parameters' shapes, or the time limit."""
        drawn = self.drawn(jnp.zeros(2, jnp.uint32), params)
        shapes = jax.tree.map(jnp.shape, params)
        drawn_shapes = jax.tree.map(jnp.shape, drawn)
        if not same_structure(params, drawn) or shapes != drawn_shapes:
            raise UsageError(
                f"{self._label} must return parameters like the environment's, of shapes "
                f"{shapes}, not {drawn_shapes}."
            )
        if isinstance(env, Adapter):
            limit = env.max_steps_for(params)
            drawn_limit = env.max_steps_for(drawn)
            if isinstance(drawn_limit, jax.Array) and drawn_limit is not limit:
                raise UsageError(f"{self._label} changes the time limit, which all episodes share.")


def _key_and_seed(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The key of the environment's own `reset`, and the seed of the episode's parameters."""
    seed_key, reset_key = jax.random.split(key)
    return reset_key, jax.random.bits(seed_key, (2,), jnp.uint32)


def _adapter_within(env: Any, params: PyTree, depth: int = 8) -> Adapter | None:
    """The library's environment that `env` is, or that it wraps and hands its parameters to."""
    if isinstance(env, Adapter):
        return env if same_structure(env.default_params, params) else None
    if depth == 0:
        return None
    for attribute in getattr(env, "__dict__", {}).values():
        if hasattr(attribute, "step"):
            adapter = _adapter_within(attribute, params, depth - 1)
            if adapter is not None:
                return adapter
    return None


def _draw_all(samplers: Mapping[str, Sampler], key: jax.Array, params: PyTree) -> PyTree:
    """`params`, with a random value in place of each parameter that has a sampler."""
    keys = jax.random.split(key, len(samplers))
    drawn = {}
    for i, name in enumerate(sorted(samplers)):
        drawn[name] = samplers[name](keys[i])
    return with_parts(params, drawn)


def _sampler(name: str, entry: Any, params: PyTree) -> Sampler:
    """A function from a key to a random value of the parameter `name`.

    `entry` is a list of values to pick from, or a range such as "0.5..2" to draw each element from.
    """

    def checked(value: Any) -> np.ndarray:
        return checked_changes("randomize", params, {name: value})[name]

    if not isinstance(entry, str):
        values = np.stack([checked(value) for value in entry])
        return lambda key: jax.random.choice(key, jnp.asarray(values))

    default = checked(named_parts(params).get(name))
    dtype = jax.dtypes.canonicalize_dtype(default.dtype)
    low, high, is_log, is_whole = read_range(f"randomize.{name}", entry)
    if is_whole:
        high += 1  # a draw is rounded down, and the upper end must be possible too

    def sample(key: jax.Array) -> jax.Array:
        value = scale_to_range(
            jax.random.uniform(key, default.shape, jnp.float32), low, high, is_log
        )
        if is_whole:
            return jnp.clip(jnp.floor(value), low, high - 1).astype(dtype)
        return value

    return sample

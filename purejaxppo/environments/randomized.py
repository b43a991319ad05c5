"""Domain randomisation (Tobin et al. 2017, arXiv:1703.06907): parameters for each episode."""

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
from purejaxppo.environments.params import checked_changes, with_parts
from purejaxppo.environments.spaces import named_parts
from purejaxppo.environments.vector import JaxVectorEnv, same_structure, strongly_typed

Randomizer = Callable[[jax.Array, PyTree], PyTree]


class RandomizedVectorEnv(JaxVectorEnv):
    """Each episode keeps a key, from which every step draws the same parameters.

    So whatever isn't drawn stays one array for all copies, and still follows its schedule.
    """

    def __init__(self, env: Any, randomize: Any) -> None:
        self._source, params = randomize, getattr(env, "default_params", None)
        if isinstance(randomize, Mapping):
            draws = {name: _draw(name, entry, params) for name, entry in randomize.items()}
            self._randomize: Randomizer = partial(_draw_all, draws)
            self._label, is_translated = "randomize", False
        else:
            own = resolve(randomize)
            adapter = _adapter_within(env, params)
            self._randomize = adapter.randomizer(own) if adapter else own
            self._label = f"randomize = {getattr(own, '__name__', 'a function')}"
            is_translated = self._randomize is not own
        if not is_translated:
            jax.eval_shape(lambda x: self._check(env, strongly_typed(x)), params)
        super().__init__(env)

    def around(self, env: Any) -> "RandomizedVectorEnv":
        return RandomizedVectorEnv(env, self._source)

    def replaces(self, name: str) -> bool:
        """Whether the draws are the same whatever the value of this parameter."""
        if isinstance(self._source, Mapping):
            return name in self._source
        with jax.core.eval_context():
            params = strongly_typed(self.default_params)
            old = named_parts(params)[name]
            changed = with_parts(params, {name: ~old if old.dtype == bool else 2 * old + 1})
            seeds = jnp.arange(16, dtype=jnp.uint32).reshape(-1, 2)
            draws = (jax.vmap(self.drawn, (0, None))(seeds, x) for x in (params, changed))
            return all(jax.tree.leaves(jax.tree.map(np.array_equal, *draws)))

    def _checked_reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        reset_key, seed = _key_and_seed(key)
        state, obs = super()._checked_reset(reset_key, self.drawn(seed, params))
        return (state, seed), obs

    def _checked_step(
        self, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        state, seed = state
        state, result = super()._checked_step(key, state, actions, self.drawn(seed, params))
        return (state, seed), result

    def as_users_see(self, values: dict[str, PyTree]) -> dict[str, PyTree]:
        own = super().as_users_see(values)
        if "state" in own:
            own["state"], seed = own["state"]
            if "params" in own:
                own["params"] = self.drawn(seed, own["params"])
        elif "params" in own:  # of a reset
            own["key"], seed = _key_and_seed(own["key"])
            own["params"] = self.drawn(seed, own["params"])
        return own

    def drawn(self, seed: jax.Array, params: PyTree) -> PyTree:
        # Under `vmap`, the rbg generator would draw by the first copy's key alone.
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        with blaming(self._label):
            return self._randomize(key, jax.tree.map(lambda x: x, params))

    def _check(self, env: Any, params: PyTree) -> None:
        drawn = self.drawn(jnp.zeros(2, jnp.uint32), params)
        shapes = [jax.tree.map(jnp.shape, x) for x in (params, drawn)]
        if not same_structure(params, drawn) or shapes[0] != shapes[1]:
            raise UsageError(
                f"{self._label} must return parameters like the environment's, of shapes "
                f"{shapes[0]}, not {shapes[1]}."
            )
        limits = [env.max_steps_for(x) for x in (params, drawn)] if isinstance(env, Adapter) else []
        if limits and isinstance(limits[1], jax.Array) and limits[0] is not limits[1]:
            raise UsageError(f"{self._label} changes the time limit, which all episodes share.")


def _key_and_seed(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The key of the environment's own `reset`, and the seed of the episode's parameters."""
    seed_key, reset_key = jax.random.split(key)
    return reset_key, jax.random.bits(seed_key, (2,), jnp.uint32)


def _adapter_within(env: Any, params: PyTree, depth: int = 8) -> Adapter | None:
    """The library's environment that `env` is, or that it wraps and hands its parameters to."""
    if isinstance(env, Adapter):
        return env if same_structure(env.default_params, params) else None
    inner = (x for x in getattr(env, "__dict__", {}).values() if depth and hasattr(x, "step"))
    return next(filter(None, (_adapter_within(x, params, depth - 1) for x in inner)), None)


def _draw_all(
    draws: Mapping[str, Callable[..., jax.Array]], key: jax.Array, params: PyTree
) -> PyTree:
    keys = jax.random.split(key, len(draws))
    return with_parts(params, {name: draws[name](keys[i]) for i, name in enumerate(sorted(draws))})


def _draw(name: str, entry: Any, params: PyTree) -> Callable[[jax.Array], jax.Array]:
    """One of a list's values, or from a range, each element of the parameter by itself."""
    if not isinstance(entry, str):
        values = np.stack([checked_changes("randomize", params, {name: x})[name] for x in entry])
        return lambda key: jax.random.choice(key, jnp.asarray(values))
    default = checked_changes("randomize", params, {name: named_parts(params).get(name)})[name]
    low, high, log, whole = read_range(f"randomize.{name}", entry)
    high, dtype = high + whole, jax.dtypes.canonicalize_dtype(default.dtype)

    def draw(key: jax.Array) -> jax.Array:
        share = jax.random.uniform(key, default.shape, jnp.float32)
        value = low * (high / low) ** share if log else low + share * (high - low)
        return jnp.clip(jnp.floor(value), low, high - 1).astype(dtype) if whole else value

    return draw

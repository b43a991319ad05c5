"""Many copies of an environment, in the one form that the algorithm steps.

In this form every value is a dict by agent, matches its space, and has a leading axis of copies.
"""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree, UsageError, settings
from purejaxppo.environments import info, spaces
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.env import TimeStep
from purejaxppo.kernels import target
from purejaxppo.kernels.batching import only_if_any
from purejaxppo.kernels.keys import consecutive_keys
from purejaxppo.kernels.rows import over_rows

Start = tuple[PyTree, PyTree]  # the states and first observations of new episodes

SOLE_AGENT = "agent"


def select(rows: jax.Array, chosen: PyTree, other: PyTree) -> PyTree:
    """Take the marked rows from `chosen` and the rest from `other`."""
    return jax.tree.map(
        lambda a, b: jnp.where(rows.reshape(rows.shape + (1,) * (b.ndim - rows.ndim)), a, b),
        chosen,
        other,
    )


def same_structure(first: PyTree, second: PyTree) -> bool:
    structures: list[Any] = [jax.tree.structure(first), jax.tree.structure(second)]
    return structures[0] == structures[1]


def strongly_typed(tree: PyTree) -> PyTree:
    """Python numbers are weakly typed: fed back as state, they'd cause a second compilation."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)


class VectorEnv:
    """The interface that the trainer, the runs and the videos use."""

    on_host = False
    show_progress: bool | None = None  # of an evaluation on the host. None is for a terminal alone.

    def __init__(self, env: Any) -> None:
        self.env = env
        self.faults = list(env.faults) if isinstance(env, Adapter) else []
        self.default_params = getattr(env, "default_params", None)
        self.is_multi_agent = hasattr(env, "agents")
        self.agents = tuple(env.agents) if self.is_multi_agent else (SOLE_AGENT,)
        self.obs_spaces = self._spaces("observation_space")
        self.action_spaces = self._spaces("action_space")
        self.info_types: info.Info = {}  # the shape and dtype of each entry, for one copy
        limit = getattr(env, "max_steps", None)
        self._max_steps = settings.optional(settings.whole(1))("max_steps", limit)

    @property
    def metric_names(self) -> list[str]:
        """Of the metrics that come of `info`."""
        return info.metric_names(info.scalars(self.info_types, leading=0))

    def time_limit(self, params: PyTree) -> Any:
        return self.env.max_steps_for(params) if isinstance(self.env, Adapter) else self._max_steps

    def reset(self, key: jax.Array, params: PyTree, count: int) -> Start:
        """Begin `count` episodes."""
        raise NotImplementedError

    def step(
        self, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """One step in each copy. None resets itself."""
        raise NotImplementedError

    def reset_to(self, levels: jax.Array, key: jax.Array, params: PyTree) -> Start:
        """Begin an episode for each of `levels`, the seeds of `reset`. `key` is for all else."""
        raise NotImplementedError

    def step_where(
        self, active: jax.Array, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """As `step`, while ended copies wait for `restart`. Their results mean nothing."""
        stepped, result = self.step(key, state, actions, params)
        return select(active, stepped, state), result

    def restart(self, current: Start, ended: jax.Array, draw_start: Callable[[], Start]) -> Start:
        """`current`, with new episodes in the copies that have `ended`."""
        return only_if_any(ended, lambda: select(ended, draw_start(), current), current)

    def around(self, env: Any) -> "VectorEnv":
        """The same vectorised form, of an environment with the same spaces."""
        return type(self)(env)

    def unwrapped(self, state: PyTree, obs: PyTree) -> Start:
        """Without what the trainer's wrappers add."""
        return state, obs

    def was_idle(self, state: PyTree) -> jax.Array | None:
        """Where the `step` that gave `state` ignored the action, and began a new episode."""
        return None

    def kernel_rows(self, by_copy: PyTree) -> PyTree:
        """The `rows` for `over_rows`, of a function that steps these environments."""
        return by_copy if target.current().compiles_environment and not self.on_host else ()

    def most_members(self, count: int) -> int | None:
        """How many can each have `count` copies at once, if there is a limit."""
        return None

    def trace(self) -> tuple[Any, Any]:
        """The jaxprs of `reset` and of `step`, for one copy."""
        key, params = jax.random.key(0), strongly_typed(self.default_params)
        reset, (state, _) = jax.make_jaxpr(lambda: self.reset(key, params, 1), return_shape=True)()
        actions = spaces.zeros(self.action_spaces, (1,))
        step = jax.make_jaxpr(lambda state: self.step(key, state, actions, params))(state)
        return reset.jaxpr, step.jaxpr

    def renamed(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """A program's metrics, under the names that users know."""
        return dict(metrics)

    def release(self, state: PyTree) -> None:
        """Free whatever `state` holds outside JAX."""

    def release_all(self) -> None:
        """Free whatever any state holds outside JAX."""

    def _spaces(self, name: str) -> dict[str, PyTree]:
        return self._by_agent(getattr(self.env, name), name, lambda _, s, p: spaces.as_tree(s, p))

    def _by_agent(self, value: Any, path: str, read: Callable[[str, Any, str], Any]) -> PyTree:
        if not self.is_multi_agent:
            return {SOLE_AGENT: read(SOLE_AGENT, value, path)}
        if not isinstance(value, Mapping) or set(value) != set(self.agents):
            found = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise UsageError(f"{path} must be a dict with keys {list(self.agents)}, not {found}.")
        return {agent: read(agent, value[agent], f"{path}.{agent}") for agent in self.agents}

    def _conform_obs(self, obs: PyTree, path: str) -> PyTree:
        return self._by_agent(obs, path, lambda a, x, p: spaces.conform(self.obs_spaces[a], x, p))


class JaxVectorEnv(VectorEnv):
    """`vmap` over an environment written in JAX."""

    # While a NaN is searched for, this is given the arguments and the results of every step.
    watch: Callable[[dict[str, PyTree], dict[str, PyTree]], None] | None = None

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # Under jit, a slow environment is traced once, however many programs use it.
        self._reset_one = jax.jit(self._checked_reset)
        self._step_one = jax.jit(self._checked_step)
        try:
            with target.as_written():
                self.state_types, self.info_types = self._settle_types()
        except (TypeError, jax.errors.JAXIndexError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            *_, at = (each for each in frames if not each.filename.startswith(jax.__path__[0]))
            raise UsageError(
                f"{type(env).__name__} can't be jitted, at {at.filename}:{at.lineno}: {at.line}\n"
                f"{str(error).splitlines()[0]}\n"
                "It needs reset(key, params) and step(key, state, action, params), with jnp.where "
                "for `if`, jax.numpy for NumPy, and shapes that don't depend on params."
            ) from error
        shows_masks = any(
            isinstance(x, dict) and spaces.MASK_KEY in x for x in self.obs_spaces.values()
        )
        if not shows_masks and (spaces.MASK_KEY in self.info_types or hasattr(env, "action_masks")):
            self.faults.append(
                f"{type(env).__name__} offers a mask that nothing would obey. Make the observation "
                f"a Dict, with the mask under {spaces.MASK_KEY!r}."
            )

    def reset(self, key: jax.Array, params: PyTree, count: int) -> Start:
        return self.reset_with(consecutive_keys(key, count), params)

    def reset_to(self, levels: jax.Array, key: jax.Array, params: PyTree) -> Start:
        # Under `vmap`, the rbg generator would draw by the first copy's key alone.
        keys = jax.vmap(lambda level: jax.random.key(level, impl="threefry2x32"))(levels)
        return self.reset_with(keys, params)

    def step(
        self, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        keys = consecutive_keys(key, len(jax.tree.leaves(actions)[0]))
        state = self.unpacked(state, len(keys))
        stepped, result = _for_each_copy(
            "the environment's step", self._step_one, params, keys, state, actions
        )
        if self.watch is not None:
            self.watch(
                {"key": keys, "state": state, "actions": actions, "params": params},
                {"state": stepped, "obs": result.obs, "reward": result.reward},
            )
        return self._packed(stepped), result._replace(obs=self._narrowed(result.obs))

    def as_users_see(self, values: dict[str, PyTree]) -> dict[str, PyTree]:
        """Arguments or results of a step, by name, in the environment's own form."""
        own = dict(values)
        if not self.is_multi_agent:
            for name in own.keys() & {"actions", "obs", "reward"}:
                own[name] = own[name][SOLE_AGENT]
        return own

    def trace_one_copy(self) -> tuple[Any, Any]:
        """The jaxprs of the environment's own `reset` and `step`, with the constants in them."""
        key, actions, params = self.argument_types()
        with target.as_written():
            reset = jax.make_jaxpr(self._reset_one)(key, params)
            return reset, jax.make_jaxpr(self._step_one)(key, self.state_types, actions, params)

    def call_one_copy(self, method: str, arguments: dict[str, PyTree]) -> dict[str, PyTree]:
        """The results of "reset" or "step", by name, in the environment's own form."""
        key, params = arguments["key"], arguments["params"]
        with target.as_written():
            if method == "reset":
                state, obs = self._checked_reset(key, params)
                return self.as_users_see({"state": state, "obs": obs})
            state, result = self._checked_step(
                key, arguments["state"], arguments["actions"], params
            )
            return self.as_users_see({"state": state, "obs": result.obs, "reward": result.reward})

    def reset_with(self, keys: jax.Array, params: PyTree) -> Start:
        state, obs = _for_each_copy("the environment's reset", self._reset_one, params, keys)
        return self._packed(state), self._narrowed(obs)

    def _narrowed(self, obs: PyTree) -> PyTree:
        def narrow(part: Any, x: jax.Array) -> jax.Array:
            return x.astype(jnp.uint8) if isinstance(part, spaces.Flags) else x

        return jax.tree.map(narrow, self.obs_spaces, obs)

    def _checked_reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        result = self.env.reset(key, params)
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError("reset must return (state, obs).")
        return _as_state(result[0], "reset"), self._conform_obs(result[1], "reset's obs")

    def _checked_step(
        self, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        action = actions if self.is_multi_agent else actions[SOLE_AGENT]
        result = self.env.step(key, state, action, params)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], TimeStep)):
            raise UsageError("step must return (state, pj.TimeStep(obs, reward, terminated)).")
        state, outcome = result
        return _as_state(state, "step"), TimeStep(
            obs=self._conform_obs(outcome.obs, "step's obs"),
            reward=self._scalars(outcome.reward, "step's reward", jnp.float32),
            terminated=self._scalars(outcome.terminated, "step's terminated", bool),
            truncated=self._scalars(outcome.truncated, "step's truncated", bool),
            info=info.conform(outcome.info, self.agents if self.is_multi_agent else ()),
        )

    def _scalars(self, value: Any, path: str, dtype: Any) -> dict[str, jax.Array]:
        def read(_: str, entry: Any, where: str) -> jax.Array:
            array = spaces.as_array(entry, where)
            if array.size != 1:
                raise UsageError(f"{where} has shape {array.shape}, but must be a scalar.")
            return array.reshape(()).astype(dtype)

        if isinstance(value, Mapping):
            return self._by_agent(value, path, read)
        return {agent: read(agent, value, path) for agent in self.agents}

    def argument_types(self) -> tuple[Any, PyTree, PyTree]:
        """Of one copy's key and actions, and of the parameters."""
        key = jax.eval_shape(lambda: consecutive_keys(jax.random.key(0), 1)[0])
        actions = jax.eval_shape(lambda: spaces.zeros(self.action_spaces))
        try:
            params = jax.eval_shape(lambda: strongly_typed(self.default_params))
        except TypeError as error:
            raise UsageError(f"default_params must be a pytree of numbers: {error}") from error
        return key, actions, params

    def _settle_types(self) -> tuple[PyTree, info.Info]:
        """The types of the state and of `info`. A 0 from `reset` may be a float after `step`."""
        key, actions, params = self.argument_types()
        state, _ = jax.eval_shape(self._reset_one, key, params)
        while True:
            stepped, result = jax.eval_shape(self._step_one, key, state, actions, params)
            if not same_structure(stepped, state):
                raise UsageError(
                    f"step's state is {jax.tree.structure(stepped)}, but reset's is "
                    f"{jax.tree.structure(state)}. They must be alike."
                )
            widened = jax.tree.map_with_path(_widen, state, stepped)
            if jax.tree.leaves(widened) == jax.tree.leaves(state):
                return state, dict(result.info)
            state = widened

    def _packed(self, state: PyTree) -> list[jax.Array]:
        """The leaves in their settled types, less empty ones (MuJoCo's), which XLA can't shard."""
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(self.state_types), strict=True)
        return [x if x.dtype == kind.dtype else x.astype(kind.dtype) for x, kind in pairs if x.size]

    def unpacked(self, leaves: list[jax.Array], count: int) -> PyTree:
        """The states of `count` copies, in the environment's own form."""
        kept = iter(leaves)
        return jax.tree.map(
            lambda kind: next(kept) if kind.size else jnp.zeros((count, *kind.shape), kind.dtype),
            self.state_types,
        )


def _for_each_copy(name: str, function: Callable[..., Any], params: PyTree, *own: PyTree) -> Any:
    """`function(*own, params)`, mapped over the first axis of `own`."""

    @target.as_written()
    def mapped() -> Any:
        return jax.vmap(function, (*[0] * len(own), None))(*own, params)

    return over_rows(name, mapped, own if target.current().compiles_environment else ())


def _as_state(state: PyTree, method: str) -> PyTree:
    def read(path: Any, leaf: Any) -> jax.Array:
        return spaces.as_array(leaf, f"{method}'s state{jax.tree_util.keystr(path)}")

    return strongly_typed(jax.tree.map_with_path(read, state))


def _widen(path: Any, before: Any, after: Any) -> jax.ShapeDtypeStruct:
    if before.shape != after.shape:
        raise UsageError(
            f"state{jax.tree_util.keystr(path)} has shape {before.shape} after reset, "
            f"but {after.shape} after step."
        )
    if before.dtype == after.dtype:
        return before
    return jax.ShapeDtypeStruct(before.shape, jnp.result_type(before.dtype, after.dtype))

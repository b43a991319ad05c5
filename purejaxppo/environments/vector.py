"""Many copies of an environment, in the one form that the algorithm steps.

In this form every value is a dict by agent, matches its space, and has a leading axis of copies.

In this file, a *type* is an array's shape and dtype. A `path` names a value in error messages. A
*fault* is a message that says why training would go wrong. A *kernel* is a function that our
compiler has turned into machine code for a CPU.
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
    """Take the marked rows from `chosen` and the rest from `other`.

    Args:
        rows: Booleans, such as of shape [copies].
        chosen: A pytree whose leaves' shapes begin with the shape of `rows`.
        other: A pytree like `chosen`.
    """

    def select_leaf(chosen_leaf: jax.Array, other_leaf: jax.Array) -> jax.Array:
        new_axes = (1,) * (other_leaf.ndim - rows.ndim)
        return jnp.where(rows.reshape(rows.shape + new_axes), chosen_leaf, other_leaf)

    return jax.tree.map(select_leaf, chosen, other)


def same_structure(first: PyTree, second: PyTree) -> bool:
    """Whether two pytrees have the same containers and keys, whatever their leaves."""
    structure: Any = jax.tree.structure(first)
    return structure == jax.tree.structure(second)


def is_state_and_time_step(returned: Any) -> bool:
    """Whether a user's `step` has returned the pair that it should."""
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    return is_pair and isinstance(returned[1], TimeStep)


def strongly_typed(tree: PyTree) -> PyTree:
    """`tree` with each leaf as an array of a fixed dtype.

    JAX gives a Python number a "weak" type. A state that holds one would change its type in the
    first step, and the step would then be compiled a second time.
    """
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)


class VectorEnv:
    """Many copies of an environment, as the trainer, the evaluations and the videos step them.

    `JaxVectorEnv` is the form for an environment written in JAX, and `HostVectorEnv` for one that
    is ordinary Python. Observations, actions, rewards and endings are dicts by agent, and their
    arrays have the shape [copies, ...]. All copies share one `params`.
    """

    on_host = False
    # Whether an evaluation on the host shows its progress. With None, it does so in a terminal.
    show_progress: bool | None = None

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
        """The names of the metrics that are logged from `info`."""
        return info.metric_names(info.scalars(self.info_types, leading=0))

    def time_limit(self, params: PyTree) -> Any:
        """The most steps in an episode, or None. It may be traced, if it is a parameter."""
        if isinstance(self.env, Adapter):
            return self.env.max_steps_for(params)
        return self._max_steps

    def reset(self, key: jax.Array, params: PyTree, count: int) -> Start:
        """Begin `count` episodes."""
        raise NotImplementedError

    def step(
        self, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Take one step in each copy. A copy whose episode ends is not reset until `restart`."""
        raise NotImplementedError

    def reset_to(self, levels: jax.Array, key: jax.Array, params: PyTree) -> Start:
        """Begin an episode for each seed in `levels`. `key` is for the wrappers' randomness."""
        raise NotImplementedError

    def step_where(
        self, active: jax.Array, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Step only the `active` copies. The others keep their state: ignore their results."""
        stepped, result = self.step(key, state, actions, params)
        return select(active, stepped, state), result

    def restart(self, current: Start, ended: jax.Array, draw_start: Callable[[], Start]) -> Start:
        """`current`, with new episodes in the copies that have `ended`."""
        return only_if_any(ended, lambda: select(ended, draw_start(), current), current)

    def copies_of(self, env: Any) -> "VectorEnv":
        """Vectorise `env` in the same way as this one. It must have the same spaces."""
        return type(self)(env)

    def unwrapped(self, state: PyTree, obs: PyTree) -> Start:
        """The state and the observation, without what the trainer's wrappers have added."""
        return state, obs

    def was_idle(self, state: PyTree) -> jax.Array | None:
        """Which copies ignored their last action and began a new episode, or None if none can."""
        return None

    def kernel_rows(self, by_copy: PyTree) -> PyTree:
        """`by_copy` if this environment may be compiled into a kernel, or else an empty tuple.

        `by_copy` holds arrays with a leading axis of copies. Pass the result to
        `kernels.rows.over_rows`, which tries no kernel for an empty tuple.
        """
        if target.current().compiles_environment and not self.on_host:
            return by_copy
        return ()

    def most_members(self, count: int) -> int | None:
        """How many members can each have `count` copies at once, or None if there is no limit."""
        return None

    def trace(self) -> tuple[Any, Any]:
        """The jaxprs of `reset` and of `step`, for one copy."""
        key = jax.random.key(0)
        params = strongly_typed(self.default_params)
        trace_reset = jax.make_jaxpr(lambda: self.reset(key, params, 1), return_shape=True)
        reset, (state, _) = trace_reset()
        actions = spaces.zeros(self.action_spaces, (1,))
        step = jax.make_jaxpr(lambda state: self.step(key, state, actions, params))(state)
        return reset.jaxpr, step.jaxpr

    def renamed(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """`metrics` under the names that users know. Only simulators on the host change any."""
        return dict(metrics)

    def release(self, state: PyTree) -> None:
        """Free whatever `state` holds outside JAX."""

    def release_all(self) -> None:
        """Free whatever any state holds outside JAX."""

    def _spaces(self, name: str) -> dict[str, PyTree]:
        """The environment's space of this name, as a tree for each agent."""

        def read(agent: str, space: Any, path: str) -> PyTree:
            return spaces.as_tree(space, path)

        return self._by_agent(getattr(self.env, name), name, read)

    def _by_agent(self, value: Any, path: str, read: Callable[[str, Any, str], Any]) -> PyTree:
        """A dict by agent of `read(agent, its value, its path)`. `path` is for messages."""
        if not self.is_multi_agent:
            return {SOLE_AGENT: read(SOLE_AGENT, value, path)}
        if not isinstance(value, Mapping) or set(value) != set(self.agents):
            found = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise UsageError(f"{path} must be a dict with keys {list(self.agents)}, not {found}.")
        return {agent: read(agent, value[agent], f"{path}.{agent}") for agent in self.agents}

    def _conform_obs(self, obs: PyTree, path: str) -> PyTree:
        """`obs` as a dict by agent, checked against the spaces and cast to their dtypes."""

        def read(agent: str, agents_obs: PyTree, agents_path: str) -> PyTree:
            return spaces.conform(self.obs_spaces[agent], agents_obs, agents_path)

        return self._by_agent(obs, path, read)


class JaxVectorEnv(VectorEnv):
    """Copies of an environment written in JAX, stepped together by `vmap`.

    Their state is a flat list of arrays. `unpacked` gives it back in the environment's own form.
    """

    # While a NaN is searched for, this is given the arguments and the results of every step.
    watch: Callable[[dict[str, PyTree], dict[str, PyTree]], None] | None = None

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # Under jit, a slow environment is traced once, however many programs use it.
        self._reset_one = jax.jit(self._checked_reset)
        self._step_one = jax.jit(self._checked_step)
        try:
            with target.as_written():
                self.state_types, self.info_types = self._find_stable_types()
        except (TypeError, jax.errors.JAXIndexError) as error:
            raise _cant_be_jitted_error(env, error) from error

        observes_mask = any(
            isinstance(tree, dict) and spaces.MASK_KEY in tree for tree in self.obs_spaces.values()
        )
        offers_mask = spaces.MASK_KEY in self.info_types or hasattr(env, "action_masks")
        if offers_mask and not observes_mask:
            self.faults.append(
                f"{type(env).__name__} offers a mask that nothing would obey. Make the observation "
                f"a Dict, with the mask under {spaces.MASK_KEY!r}."
            )

    def reset(self, key: jax.Array, params: PyTree, count: int) -> Start:
        return self.reset_with(consecutive_keys(key, count), params)

    def reset_to(self, levels: jax.Array, key: jax.Array, params: PyTree) -> Start:
        """Begin an episode for each seed in `levels`. The same seed always gives the same start."""
        # Under `vmap`, the rbg generator would draw by the first copy's key alone.
        keys = jax.vmap(lambda level: jax.random.key(level, impl="threefry2x32"))(levels)
        return self.reset_with(keys, params)

    def step(
        self, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        count = len(jax.tree.leaves(actions)[0])
        keys = consecutive_keys(key, count)
        state = self.unpacked(state, count)
        stepped, result = _for_each_copy(
            "the environment's step", self._step_one, params, keys, state, actions
        )
        if self.watch is not None:
            self.watch(
                {"key": keys, "state": state, "actions": actions, "params": params},
                {"state": stepped, "obs": result.obs, "reward": result.reward},
            )
        return self._packed(stepped), result._replace(obs=self._flags_as_bytes(result.obs))

    def as_users_see(self, values: dict[str, PyTree]) -> dict[str, PyTree]:
        """A step's arguments or results, by name, as the user's own `step` takes or gives them."""
        shown = dict(values)
        if not self.is_multi_agent:
            for name in ("actions", "obs", "reward"):
                if name in shown:
                    shown[name] = shown[name][SOLE_AGENT]
        return shown

    def trace_one_copy(self) -> tuple[Any, Any]:
        """The jaxprs of the environment's own `reset` and `step`, with the constants in them."""
        key, actions, params = self.argument_types()
        with target.as_written():
            reset = jax.make_jaxpr(self._reset_one)(key, params)
            step = jax.make_jaxpr(self._step_one)(key, self.state_types, actions, params)
        return reset, step

    def call_one_copy(self, method: str, arguments: dict[str, PyTree]) -> dict[str, PyTree]:
        """Call "reset" or "step" without `jit` or `vmap`. Arguments and results go by name."""
        key = arguments["key"]
        params = arguments["params"]
        with target.as_written():
            if method == "reset":
                state, obs = self._checked_reset(key, params)
                return self.as_users_see({"state": state, "obs": obs})
            state, result = self._checked_step(
                key, arguments["state"], arguments["actions"], params
            )
            return self.as_users_see({"state": state, "obs": result.obs, "reward": result.reward})

    def reset_with(self, keys: jax.Array, params: PyTree) -> Start:
        """Begin an episode for each of `keys`."""
        state, obs = _for_each_copy("the environment's reset", self._reset_one, params, keys)
        return self._packed(state), self._flags_as_bytes(obs)

    def _flags_as_bytes(self, obs: PyTree) -> PyTree:
        """`obs` with each part that holds only 0s and 1s cast to bytes, to save memory."""

        def convert(part: Any, value: jax.Array) -> jax.Array:
            return value.astype(jnp.uint8) if isinstance(part, spaces.Flags) else value

        return jax.tree.map(convert, self.obs_spaces, obs)

    def _checked_reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        """Call the environment's `reset` for one copy, and check and convert what it returns."""
        result = self.env.reset(key, params)
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError("reset must return (state, obs).")
        state, obs = result
        return _state_as_arrays(state, "reset"), self._conform_obs(obs, "reset's obs")

    def _checked_step(
        self, key: jax.Array, state: PyTree, actions: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Call the environment's `step` for one copy, and check and convert what it returns."""
        action = actions if self.is_multi_agent else actions[SOLE_AGENT]
        result = self.env.step(key, state, action, params)
        if not is_state_and_time_step(result):
            raise UsageError("step must return (state, pj.TimeStep(obs, reward, terminated)).")
        state, outcome = result
        return _state_as_arrays(state, "step"), TimeStep(
            obs=self._conform_obs(outcome.obs, "step's obs"),
            reward=self._scalars(outcome.reward, "step's reward", jnp.float32),
            terminated=self._scalars(outcome.terminated, "step's terminated", bool),
            truncated=self._scalars(outcome.truncated, "step's truncated", bool),
            info=info.conform(outcome.info, self.agents if self.is_multi_agent else ()),
        )

    def _scalars(self, value: Any, path: str, dtype: Any) -> dict[str, jax.Array]:
        """One scalar for each agent, from a dict by agent or from one value for all of them."""

        def read(_: str, entry: Any, where: str) -> jax.Array:
            array = spaces.as_array(entry, where)
            if array.size != 1:
                raise UsageError(f"{where} has shape {array.shape}, but must be a scalar.")
            return array.reshape(()).astype(dtype)

        if isinstance(value, Mapping):
            return self._by_agent(value, path, read)
        return {agent: read(agent, value, path) for agent in self.agents}

    def argument_types(self) -> tuple[Any, PyTree, PyTree]:
        """The shapes and dtypes of one copy's key, of its actions, and of the parameters."""
        key = jax.eval_shape(lambda: consecutive_keys(jax.random.key(0), 1)[0])
        actions = jax.eval_shape(lambda: spaces.zeros(self.action_spaces))
        try:
            params = jax.eval_shape(lambda: strongly_typed(self.default_params))
        except TypeError as error:
            raise UsageError(f"default_params must be a pytree of numbers: {error}") from error
        return key, actions, params

    def _find_stable_types(self) -> tuple[PyTree, info.Info]:
        """The shapes and dtypes of one copy's state and of its `info`.

        An integer 0 from `reset` may be a float after `step`. So this widens the state's dtypes
        until a step no longer changes them.
        """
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
        """The state's leaves, in the dtypes of `state_types`.

        Empty arrays are left out. MuJoCo's states have some, and XLA can't shard them.
        """
        packed = []
        for leaf, like in zip(
            jax.tree.leaves(state), jax.tree.leaves(self.state_types), strict=True
        ):
            if leaf.size > 0:
                packed.append(leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype))
        return packed

    def unpacked(self, leaves: list[jax.Array], count: int) -> PyTree:
        """The states of `count` copies, in the environment's own form."""
        remaining = iter(leaves)

        def next_leaf(like: jax.ShapeDtypeStruct) -> jax.Array:
            if like.size == 0:  # `_packed` left it out
                return jnp.zeros((count, *like.shape), like.dtype)
            return next(remaining)

        return jax.tree.map(next_leaf, self.state_types)


def _cant_be_jitted_error(env: Any, error: Exception) -> UsageError:
    """The error for an environment that JAX failed to trace, with advice on how to mend it.

    It quotes the innermost line of the traceback that isn't JAX's own.
    """
    frames = traceback.extract_tb(error.__traceback__)
    outside_jax = [frame for frame in frames if not frame.filename.startswith(jax.__path__[0])]
    frame = outside_jax[-1]
    return UsageError(
        f"{type(env).__name__} can't be jitted, at {frame.filename}:{frame.lineno}: {frame.line}\n"
        f"{str(error).splitlines()[0]}\n"
        "It needs reset(key, params) and step(key, state, action, params), with jnp.where "
        "for `if`, jax.numpy for NumPy, and shapes that don't depend on params."
    )


def _for_each_copy(
    name: str, function: Callable[..., Any], params: PyTree, *by_copy: PyTree
) -> Any:
    """`function(*by_copy, params)`, mapped over the first axis of `by_copy`.

    On a CPU it may run as one kernel, which `purejaxppo benchmark` reports under `name`.
    """
    in_axes = (0,) * len(by_copy) + (None,)

    @target.as_written()
    def mapped() -> Any:
        return jax.vmap(function, in_axes)(*by_copy, params)

    rows = by_copy if target.current().compiles_environment else ()
    return over_rows(name, mapped, rows)


def _state_as_arrays(state: PyTree, method: str) -> PyTree:
    """`state` with each leaf as an array of a fixed dtype. `method` is for error messages."""

    def read(path: Any, leaf: Any) -> jax.Array:
        return spaces.as_array(leaf, f"{method}'s state{jax.tree_util.keystr(path)}")

    return strongly_typed(jax.tree.map_with_path(read, state))


def _widen(path: Any, before: Any, after: Any) -> jax.ShapeDtypeStruct:
    """The type that can hold a leaf of the state both `before` and `after` a step."""
    if before.shape != after.shape:
        raise UsageError(
            f"state{jax.tree_util.keystr(path)} has shape {before.shape} after reset, "
            f"but {after.shape} after step."
        )
    if before.dtype == after.dtype:
        return before
    return jax.ShapeDtypeStruct(before.shape, jnp.result_type(before.dtype, after.dtype))

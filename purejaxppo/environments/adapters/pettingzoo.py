"""PettingZoo's parallel environments, each as one simulator in the host's pool."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium
import jax
import numpy as np
import pettingzoo
from pettingzoo.env_registry.exceptions import PettingZooRegistryError
from pettingzoo.utils.conversions import aec_to_parallel

from purejaxppo.config import PyTree, UsageError, unknown_name
from purejaxppo.environments import spaces
from purejaxppo.environments.adapters.gymnasium import GymnasiumEnv
from purejaxppo.environments.host import values


class AllAgents(gymnasium.Env):
    """A parallel environment whose agents are always all there, as arrays need.

    Observations and actions are dicts by agent, and rewards and endings have an entry for each.
    An agent that has left stays terminated, and sees zeros.
    """

    def __init__(self, env: Any, shows_state: bool = False) -> None:
        self.parallel = env = _in_parallel(env)
        self.own = env.unwrapped  # within reach of the search for its random generators
        if not getattr(env, "possible_agents", None):
            raise UsageError(
                f"{env} needs possible_agents, since each agent's network is built first."
            )
        self.ids = {a if isinstance(a, str) else f"agent_{a}": a for a in env.possible_agents}
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)
        self.action_space = gymnasium.spaces.Dict(
            {a: env.action_space(x) for a, x in self.ids.items()}
        )
        self.shows_state = shows_state
        self.faults: list[str] = []

    def settle_spaces(self) -> None:
        """Only a reset shows which agents have a mask in `info`, and whether there is a state."""
        _, infos = self.parallel.reset(seed=0)
        state = self._state_space() if self.shows_state else None
        self.shows_state, self.masked, by_agent = state is not None, set(), {}
        for agent, own in self.ids.items():
            space, actions = self.parallel.observation_space(own), self.parallel.action_space(own)
            mask = infos.get(own, {}).get(spaces.MASK_KEY)
            self.faults += values.mask_faults(space, actions, mask)
            if values.takes_mask(space, actions, mask):
                space = values.with_mask_space(space, actions)
                self.masked.add(agent)
            if state is not None:
                space = gymnasium.spaces.Dict(_beside(space, spaces.CRITIC_KEY, state))
            by_agent[agent] = space
        self.observation_space = gymnasium.spaces.Dict(by_agent)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[PyTree, Any]:
        obs, infos = self.parallel.reset(seed=seed)
        return self._observed(obs, infos), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        present = set(self.parallel.agents)
        own = {x: actions[agent] for agent, x in self.ids.items() if x in present}
        obs, rewards, terminated, truncated, infos = self.parallel.step(own)
        staying = set(self.parallel.agents)
        for agent in staying - present:
            raise UsageError(
                f"{agent} joined during an episode of {self.parallel}. Agents may leave early, but "
                "all that take part must be there from reset."
            )
        ids = self.ids.values()
        is_cut = [x in present and bool(truncated.get(x)) for x in ids]
        # An agent may be dropped with neither flag.
        is_over = [
            bool(terminated.get(x)) or not (x in staying or cut)
            for x, cut in zip(ids, is_cut, strict=True)
        ]
        paid = [np.asarray(rewards.get(x, 0.0)).item() for x in ids]
        return self._observed(obs, infos), paid, is_over, is_cut, _means(infos)

    def render(self) -> Any:
        return self.parallel.render()

    def close(self) -> None:
        self.parallel.close()

    def __str__(self) -> str:
        return str(self.parallel)

    def _observed(self, obs: Mapping[Any, Any], infos: Mapping[Any, Any]) -> dict[str, Any]:
        state, found = self.parallel.state() if self.shows_state else None, {}
        for agent, own in self.ids.items():
            space: Any = self.observation_space[agent]  # type: ignore[index]
            if own not in obs:
                tree = spaces.as_tree(space, agent)
                found[agent] = jax.tree.map(lambda part: np.zeros(part.shape, part.dtype), tree)
                continue
            seen, mask = obs[own], infos.get(own, {}).get(spaces.MASK_KEY)
            if agent in self.masked:
                allows_all = np.ones(space[spaces.MASK_KEY].shape)
                seen = values.with_mask(
                    seen, allows_all if mask is None else values.flat_mask(mask)
                )
            elif mask is not None and not (values.shows_mask(space) or self.faults):
                raise UsageError(values.LATE_MASK)
            found[agent] = _beside(seen, spaces.CRITIC_KEY, state) if self.shows_state else seen
        return found

    def _state_space(self) -> Any:
        try:
            state = self.parallel.state()
        except NotImplementedError:
            return None
        declared = getattr(self.parallel, "state_space", None)
        return declared or gymnasium.spaces.Box(-np.inf, np.inf, np.shape(state))


class PettingZooEnv(GymnasiumEnv):
    """A way to build copies of one parallel environment. `first` is tried out, and closed."""

    def __init__(
        self,
        build: Callable[..., Any],
        first: Any,
        is_sole: bool = False,
        shows_state: bool = False,
    ) -> None:
        self._build_own, self._shows_state = build, shows_state
        tried = AllAgents(first, shows_state)
        tried.settle_spaces()

        @wraps(build)  # its signature tells whether it takes a `render_mode`
        def build_copy(**options: Any) -> AllAgents:
            if (own := build(**options)) is first and not is_sole:
                raise UsageError("The function must build a new environment at each call.")
            copy = AllAgents(own, tried.shows_state)
            copy.observation_space, copy.masked = tried.observation_space, tried.masked
            return copy

        self.agents, self.agent_axis = list(tried.ids), (len(tried.ids),)
        super().__init__(build_copy, tried, is_sole)
        self.faults = [*tried.faults, *self.faults]
        self.has_time_limit = bool(getattr(tried.own, "max_cycles", None))

    def random_actions(self) -> Callable[[PyTree, int], PyTree]:
        each = {agent: values.RandomActions(self.action_space[agent]) for agent in self.agents}
        return lambda obs, count: {agent: draw(obs[agent], count) for agent, draw in each.items()}

    def with_global_state(self) -> "PettingZooEnv":
        if self._shows_state:
            return self
        built = PettingZooEnv(self._build_own, self._build_own(), self.is_sole, shows_state=True)
        built.numbers, built.info_names = self.numbers, self.info_names
        return built

    def rebuilt(self, **options: Any) -> "PettingZooEnv":
        build = partial(self._build_own, **options)
        return PettingZooEnv(build, build(), shows_state=self._shows_state)


def _in_parallel(env: Any) -> Any:
    if not isinstance(env, pettingzoo.AECEnv):
        return env
    if not getattr(env, "metadata", {}).get("is_parallelizable"):
        raise UsageError(
            f"{env} is played in turns, and PettingZoo can't convert it to a parallel environment. "
            "If it changes only after all agents have acted, set metadata['is_parallelizable']. "
            "For board and card games, use Pgx's, such as pgx/connect_four."
        )
    return aec_to_parallel(env)


def _beside(obs: Any, name: str, more: Any) -> dict[str, Any]:
    """For a value or a space."""
    return {**(obs if isinstance(obs, Mapping) else {spaces.BARE_KEY: obs}), name: more}


def _means(infos: Mapping[Any, Any]) -> dict[str, float]:
    """Each single number, over the agents that give it."""
    given: dict[str, list[float]] = {}
    for info in filter(None, infos.values()):
        for name, x in values.flat_numbers(info).items():
            if not np.ndim(x):
                given.setdefault(name, []).append(float(x))
    return {name: sum(each) / len(each) for name, each in given.items()}


def from_function(build: Callable[..., Any], first: Any) -> PettingZooEnv:
    return PettingZooEnv(build, first)


def adapt(env: Any) -> PettingZooEnv:
    return PettingZooEnv(lambda: env, env, is_sole=True)


def make(name: str, /, **options: Any) -> PettingZooEnv:
    if name.startswith("mpe/") and find_spec("mpe2"):
        import_module("mpe2")  # it registers its environments
    kind: Any = "parallel"
    try:
        pettingzoo.spec(kind, name)
    except PettingZooRegistryError:
        kind = "aec"
    try:
        build = partial(pettingzoo.make, kind, pettingzoo.spec(kind, name), **options)
    except PettingZooRegistryError:
        known = pettingzoo.aec_registry | pettingzoo.parallel_registry
        raise unknown_name("PettingZoo environment", name, list(known)) from None
    try:
        first = build()
    except (PettingZooRegistryError, ImportError, TypeError, AssertionError) as error:
        raise UsageError(f"Can't build pettingzoo/{name}: {error}") from error
    return PettingZooEnv(build, first)

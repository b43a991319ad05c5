"""PettingZoo's environments of several agents, each as one simulator on the host.

In a *parallel* environment, all agents act at once. The *global state* is what its `state()` gives,
and only the critic sees it. A *mask* says which actions are legal.
"""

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
from purejaxppo.environments.adapter import ids_by_name
from purejaxppo.environments.adapters.gymnasium import GymnasiumEnv
from purejaxppo.environments.host import values


class AllAgents(gymnasium.Env):
    """A parallel environment as one Gymnasium environment, in which no agent ever goes missing.

    PettingZoo drops an agent that has left, but our arrays have a fixed shape. So here that agent
    stays terminated, and sees zeros. Observations and actions are dicts by agent, and rewards and
    endings are lists with an entry for each.

    The names of its attributes are in the fingerprints that runs have stored.
    """

    def __init__(self, env: Any, shows_state: bool = False) -> None:
        env = _as_parallel_env(env)
        self.parallel = env
        # The search for random generators goes only a few attributes deep, and must reach this.
        self.own = env.unwrapped
        if not getattr(env, "possible_agents", None):
            raise UsageError(
                f"{env} needs possible_agents, since each agent's network is built first."
            )
        self.ids = ids_by_name(env.possible_agents)
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)
        self.action_space = gymnasium.spaces.Dict(
            {agent: env.action_space(agent_id) for agent, agent_id in self.ids.items()}
        )
        self.shows_state = shows_state
        self.faults: list[str] = []

    def set_observation_space(self) -> None:
        """Set `observation_space`. Only a reset shows which agents have a mask in `info`."""
        _, infos = self.parallel.reset(seed=0)
        state_space = self._state_space() if self.shows_state else None
        self.shows_state = state_space is not None
        self.masked: set[str] = set()
        by_agent = {}
        for agent, agent_id in self.ids.items():
            space = self.parallel.observation_space(agent_id)
            actions = self.parallel.action_space(agent_id)
            mask = infos.get(agent_id, {}).get(spaces.MASK_KEY)
            self.faults += values.mask_faults(space, actions, mask)
            if values.should_add_mask(space, actions, mask):
                space = values.with_mask_space(space, actions)
                self.masked.add(agent)
            if state_space is not None:
                space = gymnasium.spaces.Dict(_with_critic_part(space, state_space))
            by_agent[agent] = space
        self.observation_space = gymnasium.spaces.Dict(by_agent)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[PyTree, Any]:
        obs, infos = self.parallel.reset(seed=seed)
        return self._observed(obs, infos), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        """Step the agents that are still present. The results have an entry for every agent."""
        present = set(self.parallel.agents)
        action_by_id = {}
        for agent, agent_id in self.ids.items():
            if agent_id in present:
                action_by_id[agent_id] = actions[agent]
        obs, reward_by_id, terminations, truncations, infos = self.parallel.step(action_by_id)

        staying = set(self.parallel.agents)
        joined = staying - present
        if joined:
            raise UsageError(
                f"{joined.pop()} joined during an episode of {self.parallel}. Agents may leave "
                "early, but all that take part must be there from reset."
            )

        rewards = []
        terminated = []
        truncated = []
        for agent_id in self.ids.values():
            is_truncated = agent_id in present and bool(truncations.get(agent_id))
            # An agent that is dropped with neither flag counts as terminated.
            is_dropped = agent_id not in staying and not is_truncated
            rewards.append(np.asarray(reward_by_id.get(agent_id, 0.0)).item())
            terminated.append(bool(terminations.get(agent_id)) or is_dropped)
            truncated.append(is_truncated)
        return self._observed(obs, infos), rewards, terminated, truncated, _mean_info(infos)

    def render(self) -> Any:
        return self.parallel.render()

    def close(self) -> None:
        self.parallel.close()

    def __str__(self) -> str:
        return str(self.parallel)

    def _observed(self, obs: Mapping[Any, Any], infos: Mapping[Any, Any]) -> dict[str, Any]:
        """Every agent's observation, with its mask and the global state where it has those."""
        state = self.parallel.state() if self.shows_state else None
        by_agent = {}
        for agent, agent_id in self.ids.items():
            space: Any = self.observation_space[agent]  # type: ignore[index]
            if agent_id not in obs:
                tree = spaces.as_tree(space, agent)
                by_agent[agent] = jax.tree.map(lambda part: np.zeros(part.shape, part.dtype), tree)
                continue
            seen = obs[agent_id]
            mask = infos.get(agent_id, {}).get(spaces.MASK_KEY)
            if agent in self.masked:
                if mask is None:
                    seen = values.with_mask(seen, np.ones(space[spaces.MASK_KEY].shape))
                else:
                    seen = values.with_mask(seen, values.flat_mask(mask))
            elif mask is not None and not values.has_mask(space) and not self.faults:
                raise UsageError(values.MASK_MISSING_FROM_RESET)
            by_agent[agent] = _with_critic_part(seen, state) if self.shows_state else seen
        return by_agent

    def _state_space(self) -> Any:
        """The space of the global state, or None if the environment has no such state."""
        try:
            state = self.parallel.state()
        except NotImplementedError:
            return None
        declared = getattr(self.parallel, "state_space", None)
        return declared or gymnasium.spaces.Box(-np.inf, np.inf, np.shape(state))


class PettingZooEnv(GymnasiumEnv):
    """Builds copies of one parallel environment. Its arguments are like `GymnasiumEnv`'s.

    With `shows_state`, each observation also has the global state, for a central critic.
    """

    def __init__(
        self,
        build: Callable[..., Any],
        first: Any,
        is_users_instance: bool = False,
        shows_state: bool = False,
    ) -> None:
        self._build_parallel = build
        self._shows_state = shows_state
        trial = AllAgents(first, shows_state)
        trial.set_observation_space()

        @wraps(build)  # its signature tells whether it takes a `render_mode`
        def build_copy(**options: Any) -> AllAgents:
            parallel = build(**options)
            if parallel is first and not is_users_instance:
                raise UsageError("The function must build a new environment at each call.")
            copy = AllAgents(parallel, trial.shows_state)
            copy.observation_space = trial.observation_space
            copy.masked = trial.masked
            return copy

        self.agents = list(trial.ids)
        self.agent_axis = (len(self.agents),)
        super().__init__(build_copy, trial, is_users_instance)
        self.faults = [*trial.faults, *self.faults]
        self.has_time_limit = bool(getattr(trial.own, "max_cycles", None))

    def random_actions(self) -> Callable[[PyTree, int], PyTree]:
        samplers = {agent: values.RandomActions(self.action_space[agent]) for agent in self.agents}

        def sample(obs: PyTree, count: int) -> PyTree:
            return {agent: samplers[agent](obs[agent], count) for agent in samplers}

        return sample

    def with_global_state(self) -> "PettingZooEnv":
        if self._shows_state:
            return self
        built = PettingZooEnv(
            self._build_parallel, self._build_parallel(), self.is_users_instance, shows_state=True
        )
        built.numbers = self.numbers
        built.info_names = self.info_names
        return built

    def rebuilt(self, **options: Any) -> "PettingZooEnv":
        build = partial(self._build_parallel, **options)
        return PettingZooEnv(build, build(), shows_state=self._shows_state)


def _as_parallel_env(env: Any) -> Any:
    """`env` as a parallel environment. One whose agents act in turn is converted, if it can be."""
    if not isinstance(env, pettingzoo.AECEnv):
        return env
    if not getattr(env, "metadata", {}).get("is_parallelizable"):
        raise UsageError(
            f"{env} is played in turns, and PettingZoo can't convert it to a parallel environment. "
            "If it changes only after all agents have acted, set metadata['is_parallelizable']. "
            "For board and card games, use Pgx's, such as pgx/connect_four."
        )
    return aec_to_parallel(env)


def _with_critic_part(obs: Any, state: Any) -> dict[str, Any]:
    """An observation with the global state beside it. It also works on their spaces."""
    parts = obs if isinstance(obs, Mapping) else {spaces.BARE_KEY: obs}
    return {**parts, spaces.CRITIC_KEY: state}


def _mean_info(infos: Mapping[Any, Any]) -> dict[str, float]:
    """The mean of each single number in the agents' `info`, over the agents that give it."""
    by_name: dict[str, list[float]] = {}
    for info in infos.values():
        for name, value in values.flat_numbers(info).items():
            if np.ndim(value) == 0:
                by_name.setdefault(name, []).append(float(value))
    return {name: sum(numbers) / len(numbers) for name, numbers in by_name.items()}


def from_function(build: Callable[..., Any], first: Any) -> PettingZooEnv:
    """An adapter for a function that builds environments. `first` is one that it has built."""
    return PettingZooEnv(build, first)


def adapt(env: Any) -> PettingZooEnv:
    """An adapter for the one environment that the user has built."""
    return PettingZooEnv(lambda: env, env, is_users_instance=True)


def make(name: str, /, **options: Any) -> PettingZooEnv:
    """The environment `pettingzoo/NAME`, in its parallel form if it has one."""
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

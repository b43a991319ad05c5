"""Many pairings of trained policies, played as one compiled program."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import Config, PyTree, UsageError, unknown_name
from purejaxppo.environments.games import Seat
from purejaxppo.environments.host.callback import interruptibly, own_errors
from purejaxppo.environments.vector import VectorEnv
from purejaxppo.kernels.target import compiling_for
from purejaxppo.runner.evaluation import misfits
from purejaxppo.trainer.evaluation import Player, Scores
from purejaxppo.trainer.host_evaluation import scores_in_rounds
from purejaxppo.trainer.policy import JointPolicy, Policy
from purejaxppo.trainer.self_play import PolicyOpponent
from purejaxppo.trainer.teams import Team
from purejaxppo.trainer.trainer import Trainer

_EPISODES_AT_ONCE = 8192  # on an accelerator. A CPU takes one pairing at a time.
# These change the environment that both sides share.
_WRAPPERS = ("history", "action_repeat", "action_delay", "obs_noise")


class Entrant(NamedTuple):
    name: str
    policy: Policy | JointPolicy
    config: Config | None = None  # of its run, which a lone policy lacks

    @property
    def parts(self) -> dict[str, Policy]:
        return self.policy.policies if isinstance(self.policy, JointPolicy) else {"": self.policy}


class _Spaces(NamedTuple):
    """By agent."""

    obs_spaces: dict[str, PyTree]
    action_spaces: dict[str, PyTree]


class Arena(NamedTuple):
    """Where and how a first entrant meets a second.

    With several agents, the first plays `agents` and the second the rest. In a game in turns,
    each plays one player.
    """

    trainer: Trainer  # of the first run, whose wrappers all play in
    envs: VectorEnv
    params: PyTree
    agents: tuple[str, ...]
    episodes: int
    greedy: bool
    max_steps: int | None

    @property
    def is_game(self) -> bool:
        return isinstance(self.envs.env, Seat)


def first_side(envs: VectorEnv, agents: Sequence[str] | str | None) -> tuple[str, ...]:
    """Unless they are named, it is the first agent alone."""
    if agents is None:
        return envs.agents[:1]
    named = tuple(dict.fromkeys([agents] if isinstance(agents, str) else agents))
    if not envs.is_multi_agent:
        raise UsageError("agents is for an environment with several agents. Drop it.")
    for agent in named:
        if agent not in envs.agents:
            raise unknown_name("agent", agent, envs.agents)
    if not 0 < len(named) < len(envs.agents):
        raise UsageError(f"agents must be some of {', '.join(envs.agents)}, and leave some over.")
    return named


def check_fit(entrants: Sequence[Entrant], host: Entrant) -> None:
    """All play in the environment of `host`, so each needs its spaces and its wrappers."""
    needed = _wrappers_of(host)
    for entrant in entrants:
        problems = list(misfits(_spaces_of(host), _spaces_of(entrant)))
        for name, value in _wrappers_of(entrant).items():
            if value != needed[name]:
                problems.append((name, needed[name], value))
        if problems:
            part, theirs, own = problems[0]
            raise UsageError(
                f"{entrant.name} can't play with {host.name}: its {part} is {own}, where "
                f"theirs is {theirs}. Leave it out."
            )


def _spaces_of(entrant: Entrant) -> Any:
    spaces = _Spaces({}, {})
    for policy in entrant.parts.values():
        for agent in policy.agents:
            spaces.obs_spaces[agent] = policy.model.raw_obs_space
            spaces.action_spaces[agent] = policy.model.actions.tree
    return spaces


def _wrappers_of(entrant: Entrant) -> dict[str, Any]:
    """A lone policy knows only those that change what its network reads."""
    config = entrant.config or next(iter(entrant.parts.values())).model.config
    return {name: value for name, value in vars(config).items() if name in _WRAPPERS}


@own_errors()
def play_pairs(
    entrants: Sequence[Entrant],
    pairs: np.ndarray,
    arena: Arena,
    seed: int,
    read: Callable[[Scores], jax.Array],
) -> np.ndarray:
    """What `read` makes of each episode, [pairs, episodes, ...]. `pairs` are entrants' numbers.

    Two entrants begin from the same states in either order, so each meets both sides of them.
    """
    kinds = _of_one_network(entrants)
    weights = [
        jax.tree.map(lambda *xs: np.stack(xs), *(entrants[i].policy for i in own)) for own in kinds
    ]
    blocks = {
        (a, b): np.flatnonzero(np.isin(pairs[:, 0], first) & np.isin(pairs[:, 1], second))
        for a, first in enumerate(kinds)
        for b, second in enumerate(kinds)
    }
    blocks = {both: rows for both, rows in blocks.items() if len(rows)}

    def play_all(weights: list[PyTree], params: PyTree) -> jax.Array:
        def play(both: tuple[int, int], pair: jax.Array) -> jax.Array:
            sides = []
            for kind, number in zip(both, pair, strict=True):
                row = jnp.searchsorted(kinds[kind], number, method="compare_all")
                policy = jax.tree.map(lambda x, row=row: x[row], weights[kind])
                sides.append(entrants[kinds[kind][0]]._replace(policy=policy))
            key = jax.random.fold_in(jax.random.key(seed), pair.min() * len(entrants) + pair.max())
            return read(_meet(sides[0], sides[1], arena._replace(params=params), key))

        each = [
            jax.lax.map(partial(play, both), pairs[rows], batch_size=_pairs_at_once(arena))
            for both, rows in blocks.items()
        ]
        return jnp.concatenate(each)[np.argsort(np.concatenate([*blocks.values()]))]

    platform = jax.local_devices()[0].platform
    with compiling_for(platform), arena.trainer.choosing_kernels():
        program = jax.jit(play_all).lower(weights, arena.params).compile()
    run = partial(program, weights, arena.params)
    try:
        return np.asarray(interruptibly(run) if arena.envs.on_host else run())
    finally:
        arena.envs.release_all()


def _of_one_network(entrants: Sequence[Entrant]) -> list[np.ndarray]:
    """The entrants' numbers, parted into those whose weights stack."""
    alike: dict[Hashable, list[int]] = {}
    for number, entrant in enumerate(entrants):
        alike.setdefault(jax.tree.structure(entrant.policy), []).append(number)
    return [np.array(numbers) for numbers in alike.values()]


def _pairs_at_once(arena: Arena) -> int | None:
    if jax.default_backend() == "cpu" or arena.envs.on_host:
        return None
    return max(_EPISODES_AT_ONCE // arena.episodes, 1)


def _meet(first: Entrant, second: Entrant, arena: Arena, key: jax.Array) -> Scores:
    envs = arena.envs
    if arena.is_game:
        assert isinstance(second.policy, Policy)
        envs = envs.around(envs.env.against(PolicyOpponent([second.policy], [1.0], arena.greedy)))
    teams: dict[str, Team] = {}
    policies: dict[str, PyTree] = {}
    rest = tuple(agent for agent in envs.agents if agent not in arena.agents)
    for side, (entrant, seats) in enumerate([(first, arena.agents), (second, rest)]):
        for name, policy in entrant.parts.items():
            agents = tuple(agent for agent in policy.agents if agent in seats)
            if agents:
                teams[f"{side}/{name}"] = _team(arena.trainer, policy, agents)
                policies[f"{side}/{name}"] = policy
    player = Player(envs, teams, arena.greedy)
    if envs.on_host:
        return scores_in_rounds(
            player, policies, arena.params, key, count=arena.episodes, max_steps=arena.max_steps,
            simulators=arena.trainer.config.num_envs,
        )  # fmt: skip
    return player.scores(policies, arena.params, key, arena.episodes, arena.max_steps)


def _team(host: Trainer, policy: Policy, agents: tuple[str, ...]) -> Team:
    """The host's team of these agents, with another policy's network."""
    team = copy.copy(next(each for each in host.teams.values() if agents[0] in each.agents))
    team.agents, team.model = agents, policy.model
    team.config = team.config.replace(central_critic=policy.model.config.central_critic)
    return team

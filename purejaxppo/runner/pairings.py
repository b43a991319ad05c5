"""Many pairings of trained policies, played as one compiled program."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import PyTree, UsageError, unknown_name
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
    trainer: Trainer
    policy: Policy | JointPolicy


class Arena(NamedTuple):
    """Where and how a first entrant meets a second.

    With several agents, the first plays `agents` and the second the rest. In a game in turns,
    each plays one player.
    """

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
    for agent in (agent for agent in named if agent not in envs.agents):
        raise unknown_name("agent", agent, envs.agents)
    if not 0 < len(named) < len(envs.agents):
        raise UsageError(f"agents must be some of {', '.join(envs.agents)}, and leave some over.")
    return named


def check_fit(entrants: Sequence[Entrant], envs: VectorEnv) -> None:
    """`envs` are the first entrant's."""
    first = vars(entrants[0].trainer.config)
    for entrant in entrants:
        own = vars(entrant.trainer.config)
        wrappers = [(x, first[x], own[x]) for x in _WRAPPERS if first[x] != own[x]]
        for part, needed, found in [*misfits(envs, entrant.trainer.envs), *wrappers]:
            raise UsageError(
                f"{entrant.name} can't play with {entrants[0].name}: its {part} is {found}, where "
                f"theirs is {needed}. Leave it out."
            )


@own_errors()
def play_pairs(
    entrants: Sequence[Entrant],
    pairs: np.ndarray,
    arena: Arena,
    seed: int,
    read: Callable[[Scores], jax.Array],
) -> np.ndarray:
    """What `read` makes of each episode, [pairs, episodes]. `pairs` are entrants' numbers.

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
    with compiling_for(platform), entrants[0].trainer.choosing_kernels():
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
    for side, entrant in enumerate((first, second)):
        for name, team in entrant.trainer.teams.items():
            if agents := tuple(x for x in team.agents if (x not in arena.agents) == side):
                own, policy = f"{side}/{name}", entrant.policy
                teams[own] = copy.copy(team)
                teams[own].agents = agents
                policies[own] = policy if isinstance(policy, Policy) else policy[name]
    player = Player(envs, teams, arena.greedy)
    if envs.on_host:
        return scores_in_rounds(
            player, policies, arena.params, key, count=arena.episodes, max_steps=arena.max_steps,
            simulators=first.trainer.config.num_envs,
        )  # fmt: skip
    return player.scores(policies, arena.params, key, arena.episodes, arena.max_steps)

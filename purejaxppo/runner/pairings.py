"""Playing many pairs of trained policies against each other, in one compiled program.

An entrant is one such policy. A side is the agents that one entrant of a pair controls.
"""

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
from purejaxppo.runner.evaluation import Mismatch, mismatched_spaces
from purejaxppo.trainer.evaluation import Player, Scores
from purejaxppo.trainer.host_evaluation import scores_in_rounds
from purejaxppo.trainer.policy import JointPolicy, Policy
from purejaxppo.trainer.self_play import PolicyOpponent
from purejaxppo.trainer.teams import Team
from purejaxppo.trainer.trainer import Trainer

_EPISODES_AT_ONCE = 8192  # This is for an accelerator. A CPU plays one pair at a time.
# These settings change the environment that both sides share, so the sides must agree on them.
_WRAPPER_SETTINGS = ("history", "action_repeat", "action_delay", "obs_noise")


class Entrant(NamedTuple):
    """A trained policy that takes part in a tournament or in cross-play."""

    name: str
    policy: Policy | JointPolicy
    config: Config | None = None  # The settings of its run, or None if it was given without one.

    @property
    def policies(self) -> dict[str, Policy]:
        """The policies of a `JointPolicy` by name, or a single policy under ""."""
        if isinstance(self.policy, JointPolicy):
            return self.policy.policies
        return {"": self.policy}


class _Spaces(NamedTuple):
    """The spaces of each agent, under the names that they have in a `VectorEnv`."""

    obs_spaces: dict[str, PyTree]
    action_spaces: dict[str, PyTree]


class Arena(NamedTuple):
    """Where and how the first entrant of a pair plays the second.

    With several agents, the first entrant plays `agents` and the second plays the rest. In a game
    in turns, each is one of the two players.
    """

    trainer: Trainer  # It is the first run's, and all entrants play with its wrappers.
    envs: VectorEnv
    params: PyTree
    agents: tuple[str, ...]
    episodes: int
    greedy: bool
    max_steps: int | None

    @property
    def is_game(self) -> bool:
        """Whether the environment is a game in turns."""
        return isinstance(self.envs.env, Seat)


def first_side(envs: VectorEnv, agents: Sequence[str] | str | None) -> tuple[str, ...]:
    """The agents that the first entrant plays: the user's `agents`, or by default the first one."""
    if agents is None:
        return envs.agents[:1]
    if isinstance(agents, str):
        agents = [agents]
    side = tuple(dict.fromkeys(agents))  # This drops repeats, and keeps the order.
    if not envs.is_multi_agent:
        raise UsageError("agents is for an environment with several agents. Drop it.")
    for agent in side:
        if agent not in envs.agents:
            raise unknown_name("agent", agent, envs.agents)
    if not 0 < len(side) < len(envs.agents):
        raise UsageError(f"agents must be some of {', '.join(envs.agents)}, and leave some over.")
    return side


def check_fit(entrants: Sequence[Entrant], host: Entrant) -> None:
    """Refuse an entrant whose spaces or wrappers differ from those of `host`.

    `host` is the entrant in whose environment all of them play.
    """
    host_wrappers = _wrapper_settings_of(host)
    for entrant in entrants:
        mismatches = mismatched_spaces(_spaces_of(host), _spaces_of(entrant))
        for name, value in _wrapper_settings_of(entrant).items():
            if value != host_wrappers[name]:
                mismatches.append(Mismatch(name, host_wrappers[name], value))
        if mismatches:
            name, in_host, in_entrant = mismatches[0]
            raise UsageError(
                f"{entrant.name} can't play with {host.name}: its {name} is {in_entrant}, where "
                f"theirs is {in_host}. Leave it out."
            )


def _spaces_of(entrant: Entrant) -> Any:
    """The observation and action space of each agent that the entrant can control."""
    spaces = _Spaces({}, {})
    for policy in entrant.policies.values():
        for agent in policy.agents:
            spaces.obs_spaces[agent] = policy.model.raw_obs_space
            spaces.action_spaces[agent] = policy.model.actions.tree
    return spaces


def _wrapper_settings_of(entrant: Entrant) -> dict[str, Any]:
    """The entrant's values of the settings that wrap the environment, such as `action_repeat`."""
    config: Any = entrant.config
    if config is None:
        # A policy without its run knows only the wrappers that change what its network reads.
        first_policy = next(iter(entrant.policies.values()))
        config = first_policy.model.config
    return {name: value for name, value in vars(config).items() if name in _WRAPPER_SETTINGS}


@own_errors()
def play_pairs(
    entrants: Sequence[Entrant],
    pairs: np.ndarray,
    arena: Arena,
    seed: int,
    read: Callable[[Scores], jax.Array],
) -> np.ndarray:
    """Play `arena.episodes` episodes for each pair of entrants.

    The pairs (a, b) and (b, a) get the same key. So they begin from the same states, and each
    entrant plays both sides of those.

    Args:
        entrants: The policies.
        pairs: Indices into `entrants`, with shape [pairs, 2].
        arena: The environment, and the agents of each side.
        seed: The seed of all episodes.
        read: It turns one pair's `Scores` into an array [episodes, ...].

    Returns:
        What `read` returned for each pair, with shape [pairs, episodes, ...].
    """
    # Entrants with the same architecture have their weights stacked, and share compiled code.
    architectures = _group_by_architecture(entrants)
    weights = []
    for numbers in architectures:
        policies = [entrants[number].policy for number in numbers]
        weights.append(jax.tree.map(lambda *leaves: np.stack(leaves), *policies))
    rows_by_matchup = _rows_by_matchup(pairs, architectures)

    def play_all(weights: list[PyTree], params: PyTree) -> jax.Array:
        def select_entrant(architecture: int, number: jax.Array) -> Entrant:
            """The entrant with this traced `number`, its weights picked from the stack."""
            numbers = architectures[architecture]
            index = jnp.searchsorted(numbers, number, method="compare_all")
            policy = jax.tree.map(lambda stacked: stacked[index], weights[architecture])
            return entrants[numbers[0]]._replace(policy=policy)

        def play_pair(matchup: tuple[int, int], pair: jax.Array) -> jax.Array:
            first = select_entrant(matchup[0], pair[0])
            second = select_entrant(matchup[1], pair[1])
            unordered_pair = pair.min() * len(entrants) + pair.max()
            key = jax.random.fold_in(jax.random.key(seed), unordered_pair)
            return read(_play_match(first, second, arena._replace(params=params), key))

        results = []
        for matchup, rows in rows_by_matchup.items():
            play = partial(play_pair, matchup)
            results.append(jax.lax.map(play, pairs[rows], batch_size=_pairs_at_once(arena)))
        # The results are grouped by matchup, so they are put back into the order of `pairs`.
        rows_as_played = np.concatenate(list(rows_by_matchup.values()))
        return jnp.concatenate(results)[np.argsort(rows_as_played)]

    platform = jax.local_devices()[0].platform
    with compiling_for(platform), arena.trainer.choosing_kernels():
        program = jax.jit(play_all).lower(weights, arena.params).compile()
    run = partial(program, weights, arena.params)
    try:
        return np.asarray(interruptibly(run) if arena.envs.on_host else run())
    finally:
        arena.envs.release_all()


def _group_by_architecture(entrants: Sequence[Entrant]) -> list[np.ndarray]:
    """For each architecture of network, the ascending numbers of the entrants that have it."""
    numbers_by_structure: dict[Hashable, list[int]] = {}
    for number, entrant in enumerate(entrants):
        numbers_by_structure.setdefault(jax.tree.structure(entrant.policy), []).append(number)
    return [np.array(numbers) for numbers in numbers_by_structure.values()]


def _rows_by_matchup(
    pairs: np.ndarray, architectures: Sequence[np.ndarray]
) -> dict[tuple[int, int], np.ndarray]:
    """The rows of `pairs` for each matchup: the architectures of its first and second entrant."""
    rows_by_matchup = {}
    for first, first_numbers in enumerate(architectures):
        for second, second_numbers in enumerate(architectures):
            matches = np.isin(pairs[:, 0], first_numbers) & np.isin(pairs[:, 1], second_numbers)
            if matches.any():
                rows_by_matchup[first, second] = np.flatnonzero(matches)
    return rows_by_matchup


def _pairs_at_once(arena: Arena) -> int | None:
    """How many pairs to play side by side, or None for one after another."""
    if jax.default_backend() == "cpu" or arena.envs.on_host:
        return None
    return max(_EPISODES_AT_ONCE // arena.episodes, 1)


def _play_match(first: Entrant, second: Entrant, arena: Arena, key: jax.Array) -> Scores:
    """Play the episodes of one pair."""
    envs = arena.envs
    if arena.is_game:
        # In a game in turns, the second entrant's moves are part of the environment's step.
        assert isinstance(second.policy, Policy)
        opponent = PolicyOpponent([second.policy], [1.0], arena.greedy)
        envs = envs.copies_of(envs.env.against(opponent))

    other_agents = tuple(agent for agent in envs.agents if agent not in arena.agents)
    sides = [(first, arena.agents), (second, other_agents)]
    teams: dict[str, Team] = {}
    policies: dict[str, PyTree] = {}
    for side, (entrant, agents_of_side) in enumerate(sides):
        for name, policy in entrant.policies.items():
            agents = tuple(agent for agent in policy.agents if agent in agents_of_side)
            if agents:
                teams[f"{side}/{name}"] = _team_with_policy(arena.trainer, policy, agents)
                policies[f"{side}/{name}"] = policy

    player = Player(envs, teams, arena.greedy)
    if envs.on_host:
        return scores_in_rounds(
            player,
            policies,
            arena.params,
            key,
            count=arena.episodes,
            max_steps=arena.max_steps,
            simulators=arena.trainer.config.num_envs,
        )
    return player.scores(policies, arena.params, key, arena.episodes, arena.max_steps)


def _team_with_policy(trainer: Trainer, policy: Policy, agents: tuple[str, ...]) -> Team:
    """A copy of the trainer's team for these `agents`, which acts with the network of `policy`."""
    original = next(team for team in trainer.teams.values() if agents[0] in team.agents)
    team = copy.copy(original)
    team.agents = agents
    team.model = policy.model
    team.config = team.config.replace(central_critic=policy.model.config.central_critic)
    return team

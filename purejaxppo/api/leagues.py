"""`pj.cross_play` and `pj.tournament`."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from purejaxppo.analysis.ratings import fit_ratings
from purejaxppo.api.entrants import Members, Roster, Runs, Steps, gather
from purejaxppo.config import SEED, UsageError, settings, unknown_name
from purejaxppo.runner import compilation_cache
from purejaxppo.runner.pairings import Arena, first_side, play_pairs
from purejaxppo.trainer.evaluation import Scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_EPISODES = 65_536


class CrossPlay:
    """How policies do as partners, as `cross_play` returns it.

    Attributes:
        matrix: The mean score of each pairing. The row's policy plays `agents`, and the column's
            plays the rest.
        self_play: The mean of its diagonal, where each plays with the partner that it trained with.
        cross_play: The mean of the other entries.
        gap: `self_play` less `cross_play`.
        metric: What the score is.
        agents: Those that a row's policy plays.
    """

    def __init__(self, matrix: pd.DataFrame, metric: str, agents: Sequence[str]) -> None:
        self.matrix, self.metric, self.agents = matrix, metric, tuple(agents)
        values, is_own = matrix.to_numpy(), np.eye(len(matrix), dtype=bool)
        self.self_play = float(pd.Series(values[is_own]).mean())
        self.cross_play = float(pd.Series(values[~is_own]).mean())
        self.gap = self.self_play - self.cross_play

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the matrix as a heat map.

        Args:
            ax: Matplotlib axes to draw on. Without them, a new figure is made.
        """
        from purejaxppo.viz.league_figures import draw_matrix

        return draw_matrix(self.matrix, self._sentence(), self.metric, self.agents, ax)

    def _sentence(self) -> str:
        return (
            f"Self-play {self.self_play:.4g}, cross-play {self.cross_play:.4g}, gap {self.gap:.4g}"
        )

    def __repr__(self) -> str:
        table = self.matrix.to_string(float_format="{:.4g}".format)
        return f"{table}\n{self._sentence()}, in {self.metric}."


class Tournament:
    """How policies do as opponents, as `tournament` returns it.

    Attributes:
        ratings: A row for each policy, with the best first: its `run`, `member`, `seed` and `step`,
            its `rating` with the 95% interval from `low` to `high`, and its `wins`, `draws` and
            `losses`. Ratings have a mean of 0, and a lead of 400 means odds of ten to one.
        wins: How many games the row's policy won against the column's, in both seats together.
        draws: How many of their games were drawn.
    """

    def __init__(self, entrants: pd.DataFrame, wins: np.ndarray, draws: np.ndarray) -> None:
        names = entrants.index.tolist()
        self.wins, self.draws = (pd.DataFrame(x, names, names) for x in (wins, draws))
        rating, margin = fit_ratings(wins, draws)
        table = entrants.assign(rating=rating, low=rating - margin, high=rating + margin)
        table = table.assign(wins=wins.sum(1), draws=draws.sum(1), losses=wins.sum(0))
        self.ratings = table.sort_values("rating", ascending=False, kind="stable")

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the ratings with their intervals, over the steps if members play at several.

        Args:
            ax: Matplotlib axes to draw on. Without them, a new figure is made.
        """
        from purejaxppo.viz.league_figures import draw_ratings

        return draw_ratings(self.ratings, ax)

    def __repr__(self) -> str:
        table = self.ratings.loc[:, "rating":].rename_axis(None)
        return table.round().astype(int).to_string()


def cross_play(
    runs: Runs,
    *,
    members: Members = None,
    steps: Steps = "last",
    agents: Sequence[str] | str | None = None,
    metric: str = "return",
    episodes: int = 64,
    greedy: bool | None = None,
    seed: int = 0,
) -> CrossPlay:
    """Pair every policy with every other as partners, in an environment with several agents.

    All play where the first is evaluated. They need the same spaces, but may differ in their
    networks and algorithms.

    Example:
        ```python
        result = pj.cross_play(pj.run("overcooked", seeds=4))
        print(result.gap)
        result.plot()
        ```

    Args:
        runs: A run or its folder, a list of them, or a dict that names them.
        members: Each run's members by number, or `"best"`. Without it, all that didn't diverge.
        steps: Which policies of each member: `"last"`, `"kept"` for all that `keep_every` kept,
            or a list of such steps.
        agents: Those that a row's policy plays. Without it, the first agent.
        metric: `"return"`, which is summed over the agents, `"info/NAME"` or `"info/NAME/sum"`.
        episodes: How many each entry of the matrix plays.
        greedy: Take the deterministic action, or with `False`, sample. Without it, as the first
            run was scored.
        seed: Chooses the episodes.

    Returns:
        The matrix, and the means of self-play and of cross-play.

    Raises:
        UsageError: There is a single agent or policy, or a policy's spaces don't fit.
    """
    episodes = settings.whole(1, _MOST_EPISODES)("episodes", episodes)
    roster = gather(runs, members, steps, greedy)
    arena = _arena(roster, agents, episodes)
    if len(arena.envs.agents) < 2:
        hint = "For a game in turns, use tournament." if arena.is_game else "This one has one."
        raise UsageError(f"cross_play needs an environment with several agents. {hint}")
    columns = arena.envs.renamed({name: name for name in ("return", *arena.envs.metric_names)})
    if not (isinstance(metric, str) and metric in columns):
        raise unknown_name("metric", metric, list(columns))

    def score(scores: Scores) -> jax.Array:
        total = jnp.stack([*scores.returns.values()]).sum(0)
        return (scores.info | {"return": total})[columns[metric]]

    names = roster.table.index.tolist()
    pairs = np.argwhere(np.ones((len(names), len(names))))
    with compilation_cache.in_use():
        found = _sound(play_pairs(roster.entrants, pairs, arena, SEED("seed", seed), score))
    means = pd.DataFrame(found, dtype=float).mean(axis=1).to_numpy().reshape(len(names), -1)
    return CrossPlay(pd.DataFrame(means, names, names), metric, arena.agents)


def tournament(
    runs: Runs,
    *,
    members: Members = None,
    steps: Steps = "kept",
    agents: Sequence[str] | str | None = None,
    games: int = 32,
    greedy: bool = False,
    seed: int = 0,
) -> Tournament:
    """Play every policy against every other, in both seats, and rate them.

    It takes a game in turns for two players, or an environment with several agents, where the
    side with the higher mean return wins. All play where the first policy is evaluated. They need
    the same spaces, but may differ in their networks and algorithms.

    Example:
        ```python
        result = pj.tournament(pj.run("connect_four", seeds=4, keep_every=64))
        print(result.ratings)
        result.plot()
        ```

    Args:
        runs: A run or its folder, a list of them, or a dict that names them.
        members: Each run's members by number, or `"best"`. Without it, all that didn't diverge.
        steps: Which policies of each member: `"kept"` for all that `keep_every` kept, or else
            the last, `"last"`, or a list of kept steps.
        agents: With several agents, those of one side. Without it, the first against the rest.
        games: How many each pair plays in each seat.
        greedy: Take the deterministic action. In a game without chance, all games of a pair are
            then alike, and the intervals are too narrow.
        seed: Chooses the games.

    Returns:
        The ratings, and the wins and draws of each pair.

    Raises:
        UsageError: There are no two sides or policies, or a policy's spaces don't fit.
    """
    games = settings.whole(1, _MOST_EPISODES)("games", games)
    roster = gather(runs, members, steps, settings.switch("greedy", greedy))
    arena = _arena(roster, agents, games)
    if not (arena.envs.env.players == 2 if arena.is_game else len(arena.envs.agents) > 1):
        raise UsageError(
            "A tournament needs a game in turns for two players, or an environment with several "
            "agents."
        )
    count = len(roster.entrants)
    pairs = np.argwhere(~np.eye(count, dtype=bool))
    lead = partial(_lead, arena)
    with compilation_cache.in_use():
        leads = _sound(play_pairs(roster.entrants, pairs, arena, SEED("seed", seed), lead))
    won, drawn, lost = np.zeros((3, count, count), int)
    for counts, is_so in (won, leads > 0), (drawn, leads == 0), (lost, leads < 0):
        counts[pairs[:, 0], pairs[:, 1]] = is_so.sum(1)
    return Tournament(roster.table, won + lost.T, drawn + drawn.T)


def _arena(roster: Roster, agents: Sequence[str] | str | None, episodes: int) -> Arena:
    played = roster.evaluation
    side = first_side(played.envs, agents)
    return Arena(played.envs, roster.params, side, episodes, played.greedy, played.max_steps)


def _lead(arena: Arena, scores: Scores) -> jax.Array:
    """The first side's in each game. One that a limit on its steps stopped is drawn."""
    if arena.is_game:
        return scores.info["info/win"] - scores.info["info/loss"]
    ours = [x for agent, x in scores.returns.items() if agent in arena.agents]
    theirs = [x for agent, x in scores.returns.items() if agent not in arena.agents]
    first, second = (jnp.stack(side).mean(0) for side in (ours, theirs))
    # The mean of equal returns may round otherwise for a larger side.
    return jnp.where(jnp.isclose(first, second, atol=0), 0.0, first - second)


def _sound(results: np.ndarray) -> np.ndarray:
    """With NaN for the episodes that don't count."""
    is_finite = np.isfinite(results)
    if not is_finite.all():
        warnings.warn(
            f"{np.sum(~is_finite):,} of {results.size:,} episodes gave NaN, and were left out.",
            RuntimeWarning,
            stacklevel=3,
        )
    return np.where(is_finite, results, np.nan)

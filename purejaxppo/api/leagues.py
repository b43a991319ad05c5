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
from purejaxppo.analysis.wording import listed
from purejaxppo.api.entrants import Members, Roster, Runs, Steps, gather
from purejaxppo.config import SEED, UsageError, settings, unknown_name
from purejaxppo.runner import compilation_cache
from purejaxppo.runner.pairings import Arena, first_side, play_pairs
from purejaxppo.trainer.evaluation import Scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_EPISODES = 65_536
_ROUNDING = 1e-6  # of a float32 return


class CrossPlay:
    """How policies do as partners, as `cross_play` returns it.

    Attributes:
        matrix: The mean score of each pairing. The row's policy plays `agents`, and the column's
            plays the rest. A pairing with an episode that gave NaN has no score.
        self_play: The mean of its diagonal, where each plays with the partner that it trained with.
        cross_play: The mean of the other entries.
        gap: `self_play` less `cross_play`. These three are NaN if a member diverged, since a mean
            of the others would flatter the run. Name those others in `members` to get it.
        metric: What the score is.
        agents: Those that a row's policy plays.
    """

    def __init__(
        self, matrix: pd.DataFrame, metric: str, agents: Sequence[str], diverged: Sequence[str] = ()
    ) -> None:
        self.matrix, self.metric, self.agents = matrix, metric, tuple(agents)
        values, is_own = matrix.to_numpy(), np.eye(len(matrix), dtype=bool)
        self._diverged = diverged
        self.self_play = np.nan if diverged else float(values[is_own].mean())
        self.cross_play = np.nan if diverged else float(values[~is_own].mean())
        self.gap = self.self_play - self.cross_play

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the matrix as a heat map.

        Args:
            ax: Matplotlib axes to draw on. Without them, a new figure is made.
        """
        from purejaxppo.viz.league_figures import draw_matrix

        return draw_matrix(self.matrix, self._sentence(), self.metric, self.agents, ax)

    def _sentence(self) -> str:
        if self._diverged:
            return f"No mean score: {listed(self._diverged)} diverged"
        if np.isnan(self.gap):
            return "No mean score: some episodes gave NaN"
        return (
            f"Self-play {self.self_play:.4g}, cross-play {self.cross_play:.4g}, gap {self.gap:.4g}"
        )

    def __repr__(self) -> str:
        table = self.matrix.to_string(float_format="{:.4g}".format)
        return f"{table}\n{self._sentence()}. A score is the mean {self.metric}."


class Tournament:
    """How policies do as opponents, as `tournament` returns it.

    Attributes:
        ratings: A row for each policy, with the best first: its `run`, `member`, `seed` and `step`,
            its `rating` with the 95% interval from `low` to `high`, and its `wins`, `draws` and
            `losses`. Ratings have a mean of 0, and a lead of 400 means odds of ten to one.
        wins: How many games the row's policy won against the column's, in both roles together.
        draws: How many of their games were drawn.
    """

    def __init__(
        self, entrants: pd.DataFrame, wins: np.ndarray, draws: np.ndarray, weight: float = 1.0
    ) -> None:
        names = entrants.index.tolist()
        self.wins, self.draws = (pd.DataFrame(x, names, names) for x in (wins, draws))
        rating, margin = fit_ratings(weight * wins, weight * draws)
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

    All play where the first run is evaluated. They need the same spaces, but may differ in their
    networks and algorithms. It executes the code that the runs name.

    Example:
        ```python
        result = pj.cross_play(pj.run("overcooked", seeds=4))
        print(result.gap)
        result.plot()
        ```

    Args:
        runs: A run or its folder, a list of them, or a dict that names them. Policies and their
            files may stand beside the runs.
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
    roster = gather(runs, members, steps, greedy, episodes)
    arena = _arena(roster, agents, episodes)
    if len(arena.envs.agents) < 2:
        hint = "For a game in turns, use tournament." if arena.is_game else "This one has one."
        raise UsageError(f"cross_play needs an environment with several agents. {hint}")
    columns = arena.envs.renamed({name: name for name in ("return", *arena.envs.metric_names)})
    if not (isinstance(metric, str) and metric in columns):
        raise unknown_name("metric", metric, list(columns))

    def score(scores: Scores) -> jax.Array:
        total = jnp.stack([*scores.returns.values()]).sum(0)
        value = (scores.info | {"return": total})[columns[metric]]
        return jnp.where(jnp.isfinite(total + value), value, jnp.nan)

    names = roster.table.index.tolist()
    pairs = np.argwhere(np.ones((len(names), len(names))))
    with compilation_cache.in_use():
        found = play_pairs(roster.entrants, pairs, arena, SEED("seed", seed), score)
    means = found.mean(axis=1, dtype=float).reshape(len(names), -1)
    return CrossPlay(pd.DataFrame(means, names, names), metric, arena.agents, roster.diverged)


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

    It takes a game in turns for two players, or an environment with several agents. There each
    role is compared with itself: the policy that earns more in it, from the same start, wins.
    All play where the first run is evaluated. They need the same spaces, but may differ in their
    networks and algorithms. It executes the code that the runs name.

    Example:
        ```python
        result = pj.tournament(pj.run("connect_four", seeds=4, keep_every=64))
        print(result.ratings)
        result.plot()
        ```

    Args:
        runs: A run or its folder, a list of them, or a dict that names them. Policies and their
            files may stand beside the runs.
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
        UsageError: There are no two sides or policies, a policy's spaces don't fit, or a game
            gave NaN.
    """
    games = settings.whole(1, _MOST_EPISODES)("games", games)
    roster = gather(runs, members, steps, settings.switch("greedy", greedy), games)
    arena = _arena(roster, agents, games)
    if not (arena.envs.env.players == 2 if arena.is_game else len(arena.envs.agents) > 1):
        raise UsageError(
            "A tournament needs a game in turns for two players, or an environment with several "
            "agents."
        )
    if roster.diverged:
        message = f"These diverged, and don't play: {listed(roster.diverged, 8)}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    count = len(roster.entrants)
    are_two = ~np.eye(count, dtype=bool)
    read = partial(_outcome, arena)
    outcomes = np.zeros((count, count, games, 2), np.float32)
    with compilation_cache.in_use():
        pairs = np.argwhere(are_two)
        outcomes[are_two] = play_pairs(roster.entrants, pairs, arena, SEED("seed", seed), read)
    _refuse_nan(outcomes, roster.table.index.tolist())

    leads = _leads_in_turns(outcomes) if arena.is_game else _leads_in_roles(outcomes)
    wins = (leads > 0).sum(axis=(2, 3))
    draws = (leads == 0).sum(axis=(2, 3)) * are_two
    # Both roles' results come from the same two episodes, so together they count as one game.
    return Tournament(roster.table, wins, draws, weight=1.0 if arena.is_game else 0.5)


def _arena(roster: Roster, agents: Sequence[str] | str | None, episodes: int) -> Arena:
    played = roster.evaluation
    side = first_side(played.envs, agents)
    return Arena(
        roster.trainer, played.envs, roster.params, side, episodes, played.greedy, played.max_steps
    )


def _outcome(arena: Arena, scores: Scores) -> jax.Array:
    """[games, 2]: the first side's return, and then the second's.

    In a game in turns, the second number is 1 if the first side won, and −1 if it lost. A game
    that a limit on its steps stopped is drawn.
    """
    ours = [x for agent, x in scores.returns.items() if agent in arena.agents]
    theirs = [x for agent, x in scores.returns.items() if agent not in arena.agents]
    if arena.is_game:
        theirs = [scores.info["info/win"] - scores.info["info/loss"]]
    return jnp.stack([jnp.stack(ours).mean(0), jnp.stack(theirs).mean(0)], axis=-1)


def _leads_in_roles(outcomes: np.ndarray) -> np.ndarray:
    """[policies, policies, games, 2]: the sign of the row's lead over the column, in each role.

    Two roles' returns need not be on one scale, so each is compared with itself in the other
    seating.
    """
    first, second = outcomes[..., 0], outcomes[..., 1]
    as_first = _sign_of_lead(first, first.swapaxes(0, 1))
    as_second = _sign_of_lead(second.swapaxes(0, 1), second)
    return np.stack([as_first, as_second], axis=-1)


def _leads_in_turns(outcomes: np.ndarray) -> np.ndarray:
    """The like for a game in turns, which says itself who won.

    Where one seat wins in both seatings, the policy that earned more in the same seat is ahead.
    """
    returns, results = outcomes[..., 0], outcomes[..., 1]
    leads = np.stack([results, -results.swapaxes(0, 1)], axis=-1)
    by_return = _sign_of_lead(returns, returns.swapaxes(0, 1))
    seat_decided = (results == results.swapaxes(0, 1)) & (results != 0) & (by_return != 0)
    return np.where(seat_decided[..., None], by_return[..., None], leads)


def _sign_of_lead(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    is_level = np.abs(ours - theirs) <= _ROUNDING * np.maximum(np.abs(ours), np.abs(theirs))
    return np.where(is_level, 0, np.sign(ours - theirs))


def _refuse_nan(outcomes: np.ndarray, names: list[str]) -> None:
    """Ratings are fitted to all games at once, so none can be left out."""
    broken = (~np.isfinite(outcomes)).any(axis=-1).sum(axis=-1)
    if broken.any():
        by_policy = broken.sum(axis=0) + broken.sum(axis=1)
        worst = names[by_policy.argmax()]
        raise UsageError(
            f"{broken.sum():,} games gave NaN, so there are no ratings. {worst} "
            f"played in {by_policy.max():,} of them. Leave it out, or mend the environment."
        )

"""`pj.cross_play` and `pj.tournament`, which play trained policies with or against each other.

A side, role or seat is the agents that one policy of a pair controls. A game in turns is one like
chess, whose players move one after another.
"""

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
_ROUNDING = 1e-6  # Two float32 returns count as equal if their relative difference is within this.


class CrossPlay:
    """How policies do as partners, as `cross_play` returns it.

    Attributes:
        matrix: The mean score of each pairing. The row's policy plays `agents`, and the column's
            plays the rest. A pairing with an episode that gave NaN has no score.
        self_play: The mean of its diagonal, where each plays with the partner that it trained with.
        cross_play: The mean of the other entries.
        gap: `self_play` minus `cross_play`. These three are NaN if a member diverged, since a mean
            of the others would flatter the run. To get that mean, name the others in `members`.
        metric: The name of the metric that is the score.
        agents: The agents that a row's policy plays.
    """

    def __init__(
        self, matrix: pd.DataFrame, metric: str, agents: Sequence[str], diverged: Sequence[str] = ()
    ) -> None:
        self.matrix = matrix
        self.metric = metric
        self.agents = tuple(agents)
        self._diverged = diverged
        if diverged:
            self.self_play = np.nan
            self.cross_play = np.nan
        else:
            scores = matrix.to_numpy()
            is_diagonal = np.eye(len(matrix), dtype=bool)
            self.self_play = float(scores[is_diagonal].mean())
            self.cross_play = float(scores[~is_diagonal].mean())
        self.gap = self.self_play - self.cross_play

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the matrix as a heat map.

        Args:
            ax: Matplotlib axes to draw on. Without them, a new figure is made.
        """
        from purejaxppo.viz.league_figures import draw_matrix

        return draw_matrix(self.matrix, self._describe_means(), self.metric, self.agents, ax)

    def _describe_means(self) -> str:
        if self._diverged:
            return f"No mean score: {listed(self._diverged)} diverged"
        if np.isnan(self.gap):
            return "No mean score: some episodes gave NaN"
        return (
            f"Self-play {self.self_play:.4g}, cross-play {self.cross_play:.4g}, gap {self.gap:.4g}"
        )

    def __repr__(self) -> str:
        table = self.matrix.to_string(float_format="{:.4g}".format)
        return f"{table}\n{self._describe_means()}. A score is the mean {self.metric}."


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
        self.wins = pd.DataFrame(wins, index=names, columns=names)
        self.draws = pd.DataFrame(draws, index=names, columns=names)
        rating, margin = fit_ratings(weight * wins, weight * draws)
        table = entrants.assign(
            rating=rating,
            low=rating - margin,
            high=rating + margin,
            wins=wins.sum(axis=1),
            draws=draws.sum(axis=1),
            losses=wins.sum(axis=0),
        )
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

    All policies play in the environment in which the first run is evaluated. They need the same
    spaces, but may differ in their networks and algorithms. It executes the code that the runs
    name.

    Example:
        ```python
        result = pj.cross_play(pj.run("overcooked", seeds=4))
        print(result.gap)
        result.plot()
        ```

    Args:
        runs: A run or its folder, a list of them, or a dict that names them. The list or the dict
            may also hold policies, or their files.
        members: Each run's members by number, or `"best"`. Without it, all that didn't diverge.
        steps: Which policies of each member: `"last"`, `"kept"` for all that `keep_every` kept,
            or a list of such steps.
        agents: The agents that a row's policy plays. Without it, the first agent.
        metric: `"return"`, which is summed over the agents, `"info/NAME"` or `"info/NAME/sum"`.
        episodes: How many episodes each pairing plays.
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
    # By each name that the user may give, the environment's own name for that metric.
    metric_names = arena.envs.renamed({name: name for name in ("return", *arena.envs.metric_names)})
    if not isinstance(metric, str) or metric not in metric_names:
        raise unknown_name("metric", metric, list(metric_names))

    def score(scores: Scores) -> jax.Array:
        """[episodes]: the metric, or NaN where it or the return isn't finite."""
        total_return = jnp.stack(list(scores.returns.values())).sum(axis=0)
        metrics = scores.info | {"return": total_return}
        value = metrics[metric_names[metric]]
        return jnp.where(jnp.isfinite(total_return + value), value, jnp.nan)

    names = roster.table.index.tolist()
    count = len(names)
    pairs = np.argwhere(np.ones((count, count)))  # [count², 2]: every row with every column
    with compilation_cache.in_use():
        episode_scores = play_pairs(roster.entrants, pairs, arena, SEED("seed", seed), score)
    means = episode_scores.mean(axis=1, dtype=float).reshape(count, count)
    matrix = pd.DataFrame(means, index=names, columns=names)
    return CrossPlay(matrix, metric, arena.agents, roster.diverged)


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

    It takes a game in turns for two players, or an environment with several agents. With several
    agents, both policies play each role from the same start. In each role, the policy that earns
    more wins.

    All policies play in the environment in which the first run is evaluated. They need the same
    spaces, but may differ in their networks and algorithms. It executes the code that the runs
    name.

    Example:
        ```python
        result = pj.tournament(pj.run("connect_four", seeds=4, keep_every=64))
        print(result.ratings)
        result.plot()
        ```

    Args:
        runs: A run or its folder, a list of them, or a dict that names them. The list or the dict
            may also hold policies, or their files.
        members: Each run's members by number, or `"best"`. Without it, all that didn't diverge.
        steps: Which policies of each member: `"last"`, `"kept"` for all that `keep_every` kept,
            or a list of such steps. If none were kept, `"kept"` gives the last.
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
    greedy = settings.switch("greedy", greedy)
    roster = gather(runs, members, steps, greedy, games)
    arena = _arena(roster, agents, games)
    if not _has_two_sides(arena):
        raise UsageError(
            "A tournament needs a game in turns for two players, or an environment with several "
            "agents."
        )
    if roster.diverged:
        message = f"These diverged, and don't play: {listed(roster.diverged, 8)}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    count = len(roster.entrants)
    is_off_diagonal = ~np.eye(count, dtype=bool)  # No policy plays itself.
    pairs = np.argwhere(is_off_diagonal)
    outcomes = np.zeros((count, count, games, 2), np.float32)
    with compilation_cache.in_use():
        outcomes[is_off_diagonal] = play_pairs(
            roster.entrants, pairs, arena, SEED("seed", seed), partial(_outcome, arena)
        )
    _refuse_nan(outcomes, roster.table.index.tolist())

    if arena.is_game:
        leads = _leads_in_turns(outcomes)
        weight = 1.0
    else:
        leads = _leads_in_roles(outcomes)
        # Both roles' results come from the same two episodes, so together they count as one game.
        weight = 0.5
    wins = (leads > 0).sum(axis=(2, 3))
    draws = (leads == 0).sum(axis=(2, 3))
    np.fill_diagonal(draws, 0)
    return Tournament(roster.table, wins, draws, weight)


def _arena(roster: Roster, agents: Sequence[str] | str | None, episodes: int) -> Arena:
    """The environment and the rules under which every pair of the roster's policies plays."""
    evaluation = roster.evaluation
    return Arena(
        trainer=roster.trainer,
        envs=evaluation.envs,
        params=roster.params,
        agents=first_side(evaluation.envs, agents),
        episodes=episodes,
        greedy=evaluation.greedy,
        max_steps=evaluation.max_steps,
    )


def _has_two_sides(arena: Arena) -> bool:
    if arena.is_game:
        return arena.envs.env.players == 2
    return len(arena.envs.agents) > 1


def _outcome(arena: Arena, scores: Scores) -> jax.Array:
    """The result [games, 2] of one pair: the first side's mean return, and the second's.

    In a game in turns, the second number is instead 1 if the first side won, −1 if it lost, and 0
    for a draw. A game that reaches the limit on its steps is a draw.
    """
    first_returns = []
    second_returns = []
    for agent, returns in scores.returns.items():
        if agent in arena.agents:
            first_returns.append(returns)
        else:
            second_returns.append(returns)

    first = jnp.stack(first_returns).mean(axis=0)
    if arena.is_game:
        second = scores.info["info/win"] - scores.info["info/loss"]
    else:
        second = jnp.stack(second_returns).mean(axis=0)
    return jnp.stack([first, second], axis=-1)


def _leads_in_roles(outcomes: np.ndarray) -> np.ndarray:
    """In each role, 1 if the row's policy did better than the column's, −1 if worse, or else 0.

    The returns of two roles need not be on one scale. So a policy's return in a role is compared
    with the other policy's return in that same role, when they have swapped seats.

    Args:
        outcomes: [policies, policies, games, 2], from `_outcome`. The row's policy is the first
            side. So swapping the first two axes gives the games in which it is the second.

    Returns:
        [policies, policies, games, 2], with the two roles along the last axis.
    """
    first_returns = outcomes[..., 0]
    second_returns = outcomes[..., 1]
    as_first = _sign_of_lead(first_returns, first_returns.swapaxes(0, 1))
    as_second = _sign_of_lead(second_returns.swapaxes(0, 1), second_returns)
    return np.stack([as_first, as_second], axis=-1)


def _leads_in_turns(outcomes: np.ndarray) -> np.ndarray:
    """In each seat of a game in turns, 1 if the row's policy won, −1 if it lost, or else 0.

    `outcomes` and the result have shape [policies, policies, games, 2], as in `_leads_in_roles`.

    If the same seat wins whichever policy is in it, the result says nothing about the policies.
    Then both games go to the policy that earned more in the first seat, if either did.
    """
    returns = outcomes[..., 0]
    results = outcomes[..., 1]
    swapped_results = results.swapaxes(0, 1)
    by_result = np.stack([results, -swapped_results], axis=-1)
    by_return = _sign_of_lead(returns, returns.swapaxes(0, 1))
    same_seat_won = (results == swapped_results) & (results != 0)
    use_return = same_seat_won & (by_return != 0)
    return np.where(use_return[..., None], by_return[..., None], by_result)


def _sign_of_lead(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The sign of `ours - theirs`, or 0 where they differ only by rounding."""
    tolerance = _ROUNDING * np.maximum(np.abs(ours), np.abs(theirs))
    is_equal = np.abs(ours - theirs) <= tolerance
    return np.where(is_equal, 0, np.sign(ours - theirs))


def _refuse_nan(outcomes: np.ndarray, names: list[str]) -> None:
    """Raise if any game gave NaN. Ratings are fitted to all games at once, so none is left out."""
    is_bad_game = ~np.isfinite(outcomes).all(axis=-1)  # [policies, policies, games]
    if not is_bad_game.any():
        return
    count_by_pair = is_bad_game.sum(axis=-1)
    count_by_policy = count_by_pair.sum(axis=0) + count_by_pair.sum(axis=1)
    worst = names[count_by_policy.argmax()]
    raise UsageError(
        f"{count_by_pair.sum():,} games gave NaN, so there are no ratings. {worst} "
        f"played in {count_by_policy.max():,} of them. Leave it out, or mend the environment."
    )

"""Ratings from the results of games, by the model of Bradley and Terry, on Elo's scale."""

import numpy as np
from scipy import optimize, special, stats

_POINTS = 400 / np.log(10)  # a lead of 400 points means odds of ten to one


def fit_ratings(wins: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each player's rating, with a mean of 0, and the half-width of its 95% interval.

    `wins[i, j]` counts the games that i won against j, and a draw is half a win for each. Every
    pair gets one further draw, so that a player who never loses has a finite rating. The interval
    comes of the likelihood's curvature, and takes the games to be independent.
    """
    count = len(wins)
    scored = wins + (draws + 1 - np.eye(count)) / 2
    games = scored + scored.T
    level = np.full((count, count), 1 / count)  # only differences matter: this pins the mean at 0

    def surplus(strength: np.ndarray) -> np.ndarray:
        """Expected scores less real ones, which is 0 where the likelihood is highest."""
        chance = special.expit(strength[:, None] - strength)
        return (games * chance - scored).sum(1) + level @ strength

    def curvature(strength: np.ndarray) -> np.ndarray:
        chance = special.expit(strength[:, None] - strength)
        information = games * chance * (1 - chance)
        return np.diag(information.sum(1)) - information + level

    fitted = optimize.root(surplus, np.zeros(count), jac=curvature, method="lm")
    variance = np.diag(np.linalg.inv(curvature(fitted.x)) - level)
    return _POINTS * fitted.x, _POINTS * stats.norm.ppf(0.975) * np.sqrt(variance)

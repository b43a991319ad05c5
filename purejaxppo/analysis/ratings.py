"""Ratings from the results of games, by the model of Bradley and Terry, on Elo's scale."""

import numpy as np
from scipy import optimize, special, stats

_ELO_SCALE = 400 / np.log(10)  # A lead of 400 points means odds of ten to one.


def fit_ratings(wins: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit the ratings by maximum likelihood.

    In the model, player i beats player j with probability sigmoid(strength[i] − strength[j]).
    A draw is half a win for each. Every pair gets one further draw, so that a player who never
    loses has a finite rating. The intervals come from the curvature of the likelihood, and assume
    that the games are independent.

    Args:
        wins: `wins[i, j]` counts the games that i won against j: [players, players].
        draws: `draws[i, j]` counts their draws: [players, players].

    Returns:
        The ratings, whose mean is 0, and the half-widths of their 95% intervals: both [players].
    """
    players = len(wins)
    points = wins + (draws + 1 - np.eye(players)) / 2
    games = points + points.T
    # Only differences of strength matter. This matrix adds a penalty that holds their mean at 0.
    centring = np.full((players, players), 1 / players)

    def gradient(strength: np.ndarray) -> np.ndarray:
        """The gradient of the negative log-likelihood: expected points minus actual points."""
        win_probability = special.expit(strength[:, None] - strength)
        return (games * win_probability - points).sum(axis=1) + centring @ strength

    def hessian(strength: np.ndarray) -> np.ndarray:
        win_probability = special.expit(strength[:, None] - strength)
        information = games * win_probability * (1 - win_probability)
        return np.diag(information.sum(axis=1)) - information + centring

    strength = optimize.root(gradient, np.zeros(players), jac=hessian, method="lm").x
    variance = np.diag(np.linalg.inv(hessian(strength)) - centring)
    return _ELO_SCALE * strength, _ELO_SCALE * stats.norm.ppf(0.975) * np.sqrt(variance)

import numpy as np
import pytest

from purejaxppo.analysis.ratings import fit_ratings


@pytest.mark.parametrize(("won", "drawn", "lost"), [(30, 0, 10), (5, 20, 15), (64, 0, 0)])
def test_two_players_differ_by_the_odds_of_their_score(won, drawn, lost):
    wins, draws = np.array([[0, won], [lost, 0]]), np.array([[0, drawn], [drawn, 0]])
    ratings, margins = fit_ratings(wins, draws)
    ours, theirs = won + (drawn + 1) / 2, lost + (drawn + 1) / 2
    lead, error = 400 * np.log10(ours / theirs), 400 / np.log(10) * np.sqrt(1 / ours + 1 / theirs)
    assert ratings == pytest.approx([lead / 2, -lead / 2], abs=0.05)
    assert margins == pytest.approx([1.96 * error / 2] * 2, rel=1e-3)


def test_a_ladder_on_which_the_better_always_wins_is_rated_in_its_order():
    ratings, margins = fit_ratings(np.tril(np.full((40, 40), 100_000), -1), np.zeros((40, 40)))
    assert (np.diff(ratings) > 400).all()
    assert ratings == pytest.approx(-ratings[::-1], abs=0.1)
    assert np.isfinite(margins).all()


def test_the_intervals_hold_the_true_ratings_19_times_in_20():
    truth, generator = np.array([-200.0, -50, 0, 100, 150]), np.random.default_rng(0)
    chance, is_covered = 1 / (1 + 10 ** ((truth - truth[:, None]) / 400)), []
    for _ in range(200):
        won = generator.binomial(64, chance)
        ratings, margins = fit_ratings(np.triu(won, 1) + np.triu(64 - won, 1).T, np.zeros((5, 5)))
        is_covered += [*(abs(ratings - truth) < margins)]
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.02)

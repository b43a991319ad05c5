import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from helpers import tiny
from PIL import Image

import purejaxppo as pj
from purejaxppo.cli import main

OBS = np.ones(2, np.float32)
AGENTS = ("a", "b", "c")


class Digits:
    """Each agent names a digit, and is paid it. `info` has the number that they spell."""

    agents, max_steps = AGENTS, 1
    observation_space = dict.fromkeys(AGENTS, spaces.Box(0.0, 1.0, (2,)))
    action_space = dict.fromkeys(AGENTS, spaces.Discrete(10))

    def reset(self, key, params):
        return None, dict.fromkeys(AGENTS, OBS)

    def step(self, key, state, actions, params):
        info = {"number": 100 * actions["a"] + 10 * actions["b"] + actions["c"]}
        return None, pj.TimeStep(dict.fromkeys(AGENTS, OBS), actions, True, info=info)


class Bids:
    """Two players each bid a digit in turn. The higher wins, and the first one's counts 2 more."""

    players = 2
    observation_space = spaces.Box(0.0, 1.0, (2,))
    action_space = spaces.Discrete(10)

    def to_move(self, state):
        return state[0]

    def reset(self, key, params):
        return (0, 0), OBS

    def step(self, key, state, bid, params):
        player, first_bid = state
        rewards = jnp.sign(first_bid + 2 - bid) * jnp.array([1.0, -1.0]) * player
        return (1 - player, bid), pj.TimeStep(OBS, rewards, player == 1)


def untrained(env, **settings):
    """Each policy's choice depends on its seed."""
    fixed = tiny(2, lr=0.0, normalize_obs=False, eval_episodes=0)
    return pj.run(f"{__file__}:{env}", **fixed | settings)


@pytest.fixture(scope="module")
def teams():
    """Two networks, one with memory, whose agents have their policies in different ways."""
    sweep = {"memory": ["none", "gru"]}
    return untrained("Digits", seeds=2, sweep=sweep, policy_of={"a": "x", "b": "x", "c": "y"})


@pytest.fixture(scope="module")
def bidders():
    return untrained("Bids", lr=0.03, keep_every=1, self_play=False)


@pytest.fixture(scope="module")
def digits(teams):
    """Each agent's choice [members]."""
    chosen = [teams.policy(member).act(dict.fromkeys(AGENTS, OBS))[0] for member in range(4)]
    table = pd.DataFrame(chosen).map(int)
    assert (table.nunique() > 1).all()
    return table.to_numpy().T


def test_cross_play_pairs_every_two_policies_in_one_program(teams, digits, compilations):
    result = pj.cross_play(teams, agents=["a", "c"], metric="info/number", episodes=2)
    a, b, c = digits
    expected = (100 * a + c)[:, None] + 10 * b
    np.testing.assert_array_equal(result.matrix, expected)
    assert result.self_play == pytest.approx(expected.trace() / 4)
    assert result.cross_play == pytest.approx((expected.sum() - expected.trace()) / 12)
    assert [each["fun_name"] for each in compilations].count("jit(play_all)") == 1
    [heat_map] = result.plot().axes[0].images
    np.testing.assert_array_equal(heat_map.get_array(), expected)


def test_the_command_gives_the_returns_as_json_and_as_a_table(teams, digits, tmp_path, capsys):
    out = tmp_path / "matrix.csv"
    assert main(["cross-play", str(teams.path), "--members=1,0", "--json", f"--out={out}"]) == 0
    result, (a, b, c) = json.loads(capsys.readouterr().out), digits[:, [1, 0]]
    assert result["names"] == ["member 1", "member 0"]
    assert result["matrix"] == (a[:, None] + b + c).tolist()
    assert pd.read_csv(out, index_col="name").to_numpy().tolist() == result["matrix"]


def test_among_agents_each_role_is_compared_with_itself(teams, digits):
    result, (a, b, c) = pj.tournament(teams, members=[0, 1], games=3, greedy=True), digits[:, :2]
    leads = np.array([a[0] - a[1], (b + c)[0] - (b + c)[1]])
    assert result.wins.iloc[0, 1] == 3 * (leads > 0).sum()
    assert result.wins.iloc[1, 0] == 3 * (leads < 0).sum()
    labels = [x.get_text() for x in result.plot().axes[0].get_yticklabels()]
    assert labels == [*result.ratings.index]


def played_by_rule(monkeypatch, outcome):
    """In place of real games: `outcome(first, second)` gives a pairing's two numbers."""

    def play_pairs(entrants, pairs, arena, seed, read):
        return np.array([[outcome(*pair)] * arena.episodes for pair in pairs], np.float32)

    monkeypatch.setattr("purejaxppo.api.leagues.play_pairs", play_pairs)


@pytest.mark.parametrize("game", ["teams", "bidders"])
def test_a_constant_for_one_role_hides_no_difference_in_skill(game, request, monkeypatch):
    run = request.getfixturevalue(game)
    if game == "teams":  # the second policy is the better, and the first role earns 3 more
        played_by_rule(monkeypatch, lambda first, second: (3 + first - second, second - first))
    else:  # so that the game calls that role the winner
        played_by_rule(monkeypatch, lambda first, second: (3 + first - second, 1))
    result = pj.tournament(run, members=[0, 1], steps="last", games=32)
    assert result.wins.to_numpy().tolist() == [[0, 0], [64, 0]]
    assert result.ratings.member.tolist() == [1, 0] and result.ratings.low.iloc[0] > 0


def test_no_score_leaves_out_an_episode_or_a_seed(teams, monkeypatch):
    played_by_rule(monkeypatch, lambda first, second: (np.nan if 2 in (first, second) else 1, 0))
    with pytest.raises(pj.UsageError, match=r"12 games gave NaN.* member 2 played in 12"):
        pj.tournament(teams, games=2)

    episodes = np.array([[1, 1], [np.nan, 100], [3, 5], [1, 1]])
    monkeypatch.setattr("purejaxppo.api.leagues.play_pairs", lambda *_: episodes)
    result = pj.cross_play(teams, members=[0, 1], episodes=2)
    np.testing.assert_array_equal(result.matrix, [[1, np.nan], [4, 1]])
    assert result.self_play == 1 and np.isnan([result.cross_play, result.gap]).all()

    episodes[1] = 7
    monkeypatch.setattr(teams, "summary", teams.summary.assign(diverged=[False, False, True, True]))
    result = pj.cross_play(teams, episodes=2)
    assert np.isnan(result.self_play) and "No mean score: member 2 of" in repr(result)


def test_a_policys_file_plays_beside_a_run(teams, digits, tmp_path):
    teams.policy(1).save(tmp_path / "p.npz")
    result = pj.cross_play({"lone": tmp_path / "p.npz", "run": teams}, members=0, episodes=1)
    a, b, c = digits[:, [1, 0]]
    assert result.matrix.index.tolist() == ["lone", "run: member 0"]
    np.testing.assert_array_equal(result.matrix, a[:, None] + b + c)


@pytest.mark.parametrize("at_once", [None, 7], ids=["in turn", "as on an accelerator"])
def test_a_tournament_plays_all_kept_policies_in_both_seats(bidders, at_once, monkeypatch):
    monkeypatch.setattr("purejaxppo.runner.pairings._pairs_at_once", lambda _: at_once)
    result = pj.tournament(bidders, games=5, greedy=True)
    entrants = [(member, step) for member in range(3) for step in (32, 64)]
    assert [*result.wins] == [f"seed {member} at {step}" for member, step in entrants]
    bids = np.array([bidders.policy(member, step=step).act(OBS)[0] for member, step in entrants])
    lead, are_two = bids[:, None] + 2 - bids, ~np.eye(6, dtype=bool)
    assert {-1, 1} <= set(np.sign(lead[are_two]))
    np.testing.assert_array_equal(result.wins, (5 * (lead > 0) + 5 * (lead.T < 0)) * are_two)
    np.testing.assert_array_equal(result.draws, 5 * (lead == 0) + 5 * (lead.T == 0))
    ratings = result.ratings
    assert (ratings.wins + ratings.draws + ratings.losses == 2 * 5 * 5).all()
    assert (ratings.wins + ratings.draws / 2).is_monotonic_decreasing


def test_the_command_samples_games_and_draws_the_ratings(bidders, tmp_path, capsys):
    out = tmp_path / "ratings.png"
    assert main(["tournament", str(bidders.path), "--members=0", "--json", f"--out={out}"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert 12 < result["wins"][0][1] < 52  # of 64, between policies that are nearly random
    assert all(each["low"] < each["rating"] < each["high"] for each in result["ratings"])
    assert Image.open(out).width > 500


def test_what_cannot_be_played_is_refused_by_name(teams, bidders, monkeypatch):
    monkeypatch.delattr("purejaxppo.api.leagues.play_pairs")
    both = {"ours": teams, "theirs": bidders.path}
    many = dict.fromkeys(range(42), bidders)
    for attempt, message in [
        (lambda: pj.cross_play(both, members=0), "theirs: seed 0 can't play with ours: member 0"),
        (lambda: pj.cross_play(bidders), "use tournament"),
        (lambda: pj.cross_play(teams, members=0), "at least two policies"),
        (lambda: pj.cross_play(teams, members=[0, 1], metric="info/nunber"), "'info/number'"),
        (lambda: pj.cross_play(teams, members=[0, 1], agents=AGENTS), "leave some over"),
        (lambda: pj.tournament(bidders, steps=[32, 48]), "It has: 32, 64"),
        (lambda: pj.tournament(bidders, steps="all"), "last, kept, or a list"),
        (lambda: pj.tournament(bidders, games=0), "games = 0 is not valid"),
        (lambda: pj.tournament([bidders, 3]), "runs, policies or their paths"),
        (lambda: pj.tournament([bidders.policy()] * 2), "Name at least one run"),
        (lambda: pj.tournament([bidders, teams.policy()]), "policy 1 can't play with"),
        (lambda: pj.tournament(many, games=65_536), "252 × 252 pairings.* at most 132 each"),
        (lambda: pj.cross_play(many, episodes=65_536), "126 × 126 pairings"),
    ]:
        with pytest.raises(pj.UsageError, match=message):
            attempt()

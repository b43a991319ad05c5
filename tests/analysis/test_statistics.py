import itertools
import statistics

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from purejaxppo.analysis import ancestry
from purejaxppo.analysis.comparison import EVERYTHING, EnvComparison
from purejaxppo.analysis.curves import SPEED, member_curves
from purejaxppo.analysis.findings import findings
from purejaxppo.analysis.ranking import best_of_each_run, rank, verdict
from purejaxppo.analysis.schedules import schedules
from purejaxppo.analysis.statistics import estimate, probability_of_beating
from purejaxppo.analysis.tables import RunTables
from purejaxppo.runs.warnings import _is_sign

NAN = np.nan
BY_HAND = {
    "mean": statistics.fmean,
    "iqm": lambda xs: statistics.fmean(sorted(xs)[len(xs) // 4 : len(xs) - len(xs) // 4]),
}


def tables(summary, name="run", settings=(), **metrics):
    """`metrics` are [members, iterations], at 10 steps and half a second for each iteration."""
    summary = pd.DataFrame(summary)
    swept = dict.fromkeys(summary.columns.difference(["seed", "eval_return", "diverged"]))
    defaults = {
        "member": summary.index,
        "seed": summary.index,
        "eval_return": 0.0,
        "diverged": False,
    }
    summary = summary.assign(**{k: v for k, v in defaults.items() if k not in summary})
    count = len(next(iter(metrics.values()))[0]) if metrics else 0
    rows = summary[["member", "seed"]].merge(pd.Series(range(1, count + 1), name="i"), "cross")
    rows = rows.assign(step=10 * rows.i, seconds=rows.i / 2, episodes=1)
    rows = rows.assign(**{name: np.ravel(values) for name, values in metrics.items()})
    return RunTables(name, {"sweep": swept, "pbt_every": "none", **dict(settings)}, summary, rows)


@pytest.mark.parametrize("statistic", BY_HAND)
def test_an_interval_matches_the_enumeration_of_every_resample(statistic):
    values = np.random.default_rng(0).lognormal(size=(6, 3))
    values[2:, 1], values[5, 2] = NAN, NAN
    for column, value, low, high in zip(values.T, *estimate(values, statistic), strict=True):
        known = column[~np.isnan(column)].tolist()
        assert value == pytest.approx(BY_HAND[statistic](known))
        every = np.array([*map(BY_HAND[statistic], itertools.product(known, repeat=len(known)))])
        for bound, share in (low, 0.025), (high, 0.975):
            assert (
                np.mean(every < bound - 1e-9) - 0.012
                < share
                < np.mean(every < bound + 1e-9) + 0.012
            )


@pytest.mark.parametrize(
    ("statistic", "cut", "seeds"), [("mean", 0, 9), ("iqm", 0.25, 9), ("iqm", 0.25, 50)]
)
def test_an_interval_is_scipys(statistic, cut, seeds):
    values = np.sort(np.random.default_rng(1).normal(size=(seeds, 40)), axis=0)
    expected = scipy.stats.bootstrap(
        (values,), lambda x, axis: scipy.stats.trim_mean(x, cut, axis), n_resamples=2000,
        method="percentile", rng=0,
    )  # fmt: skip
    np.testing.assert_allclose(estimate(values, statistic)[1:], expected.confidence_interval)


def test_intervals_cover_the_true_mean_about_as_often_as_they_claim():
    _, low, high = estimate(np.random.default_rng(0).normal(size=(40, 2000)), "mean")
    assert 0.92 < np.mean((low < 0) & (high > 0)) < 0.96


def test_one_seed_and_none_give_no_interval():
    np.testing.assert_equal(estimate(np.array([[3, NAN]]), "iqm"), ([3, NAN], [NAN] * 2, [NAN] * 2))


def test_the_probability_of_beating_counts_pairs():
    first, second = np.random.default_rng(0).integers(0, 5, (2, 9))
    pairs = [(a > b) + (a == b) / 2 for a in first for b in second[:6]]
    assert probability_of_beating(first, second[:6]) == pytest.approx(np.mean(pairs))
    assert np.mean(pairs) == pytest.approx(scipy.stats.mannwhitneyu(first, second[:6])[0] / 54)


def test_a_point_weighs_episodes_and_a_gap_is_bridged():
    returns, episodes = [[NAN, NAN, 1, 5, NAN, NAN, 8, NAN]], [[0, 0, 3, 1, 0, 0, 2, 0]]
    run = tables({"seed": [0]}, episode_return=returns, episodes=episodes)
    [curves] = member_curves(run, ["episode_return", SPEED], points=4)
    assert curves.steps.tolist() == [15, 35, 55, 75]
    np.testing.assert_equal(curves.values["episode_return", ""], [NAN, 2, 5, 8])
    assert curves.values[SPEED, ""].tolist() == [20] * 4


def test_members_that_share_a_seed_count_once_and_the_diverged_not_at_all():
    summary = {
        "seed": [0, 1] * 4, "lr": [1.0] * 4 + [2.0] * 4, "clip": [0.1, 0.1, 0.2, 0.2] * 2,
        "eval_return": [1, 2, 3, 6, 50, 50, 50, 1e9], "diverged": [False] * 7 + [True],
    }  # fmt: skip
    comparison = EnvComparison([tables(summary, entropy=np.c_[summary["eval_return"]])])
    sound, broken = (place.group for place in rank(comparison, comparison.groups("lr")))
    assert (sound.label, sound.scores.tolist(), sound.score("mean")) == (
        "lr = 1",
        [2, 4],
        [3, 2, 4],
    )
    assert (broken.diverged, broken.score("mean")[0]) == (1, 50)
    band = comparison.band(broken, comparison.curves(["entropy"], 9), ("entropy", ""), "mean")
    assert band.estimate.value.tolist() == [50]
    assert rank(comparison, comparison.groups(EVERYTHING))[-1].group.label == "clip = 0.2, lr = 2"
    assert best_of_each_run(comparison)[0][0] == 4


def test_an_unfinished_score_counts_each_agent_of_a_shared_policy():
    returns = {"trio/episode_return": [[-10.0]], "solo/episode_return": [[1.0]]}
    counts = {"trio/episodes": [[3]], "solo/episodes": [[1]]}
    run = tables({"eval_return": [NAN]}, **returns, **counts)
    run.agents.update(trio=[3], solo=[1])
    assert EnvComparison([run]).members.score.tolist() == [-29]


def test_runs_are_told_apart_by_the_settings_that_differ():
    same = {"gamma": 0.9, "tensorboard": True, "env_params": {"g": 1}}
    first = tables({"seed": [0]}, "a", same | {"hidden": [8]})
    second = tables({"seed": [0]}, "b", same | {"hidden": [9], "tensorboard": False})
    assert EnvComparison([first, second]).groupings() == [EVERYTHING, "run", "hidden", "nothing"]


def test_a_population_gets_no_interval():
    run = tables({"lr": [1.0, 2.0], "eval_return": [1, 3]}, settings={"pbt_every": 2})
    [group] = EnvComparison([run]).groups(EVERYTHING)
    np.testing.assert_equal(group.score("mean"), [2, NAN, NAN])


def test_a_lineage_follows_copies_back_but_not_within_one_round():
    parents = [[0, 1, 0, 0], [1, 2, 1, 1], [2, 2, 0, 2]]
    taken = ancestry.copies(tables({"seed": [0, 1, 2]}, pbt_parent=parents).metrics)
    assert ancestry.lineage(taken, 2, np.array([10, 20, 30, 40])).tolist() == [1, 0, 2, 2]


HEALTHY = {
    "entropy": np.linspace(0.7, 0.01, 20), "approx_kl": [0.01] * 20, "clip_fraction": [0.1] * 20,
    "kl_coef": [1] * 20, "explained_variance": np.linspace(0.9, -5, 20),
    "episode_return": np.r_[np.linspace(0, 100, 10), [95, 100] * 5],
}  # fmt: skip


@pytest.mark.parametrize(
    ("metric", "curve", "words"),
    [
        ("entropy", [0.7] + [0.01] * 19, "Entropy collapsed"),
        ("approx_kl", [0.2] * 20, "Updates are large"),
        ("approx_kl", [1e-6] * 20, "hardly moves"),
        ("clip_fraction", [0.5] * 20, "are clipped"),
        ("kl_coef", 2.0 ** np.arange(20), "run away"),
        ("explained_variance", [-0.1] * 20, "never predicts"),
        ("episode_return", [0] + [100] * 14 + [10] * 5, "lost over half"),
        ("episode_return", [NAN] * 20, "No episode has ended"),
    ],
)
def test_trouble_gets_one_sentence_that_names_the_member(metric, curve, words):
    metrics = {name: [own, curve if name == metric else own] for name, own in HEALTHY.items()}
    [[sentence]] = findings(EnvComparison([tables({"gamma": [0.9, 0.5]}, **metrics)]))
    assert words in sentence
    assert "member 1 (gamma = 0.5)" in sentence


def test_a_gaussians_falling_entropy_is_no_trouble():
    gaussian = {"entropy": [np.linspace(1.4, -2, 20)], "action_std": [np.linspace(1, 0.1, 20)]}
    run = tables({"seed": [0]}, episode_return=[[1] * 20], **gaussian)
    assert findings(EnvComparison([run])) == [[]]


@pytest.mark.parametrize(
    ("scores", "troubled", "settings", "advice"),
    [
        ([9, 1, 1], 1, {}, "Lower lr or epochs."),
        ([1, 1, 9], 1, {}, "Lower epochs. The best score has lr = 0.1."),
        ([1, 9, 1], 1, {"epochs": 1}, "The best score has lr = 0.01."),
        ([9, 1, 1], 0, {"epochs": 1}, "Lower lr."),  # nothing lower was tried
        ([9, 1, 1], 1, {"pbt_every": 2}, "Lower epochs."),
    ],
)
def test_advice_never_contradicts_the_results(scores, troubled, settings, advice):
    metrics = {name: np.array([own] * 3) for name, own in HEALTHY.items()}
    metrics["approx_kl"][troubled] = 0.2
    run = tables({"lr": [0.001, 0.01, 0.1], "eval_return": scores}, settings=settings, **metrics)
    [[sentence]] = findings(EnvComparison([run]))
    assert sentence.partition("0.05. ")[2] == advice


def test_the_winner_is_a_group_and_ties_and_overlaps_are_named():
    def judged(scores):
        summary = {"seed": [0, 1] * 3, "lr": [1, 1, 2, 2, 3, 3], "eval_return": scores}
        comparison = EnvComparison([tables(summary)])
        return verdict(rank(comparison, comparison.groups("lr"))), *best_of_each_run(comparison)[0]

    assert judged([9, 0, 5, 6, 1, 2]) == (
        "First is lr = 2, but its interval overlaps that of 1 other group.",
        3,
        "These settings have the run's best mean score. It is the best of 2 seeds.",
    )
    assert judged([5] * 6) == (
        "All 3 groups tie for first place.",
        0,
        "These settings tie with 2 others for the run's best mean score. "
        "It is the best of 2 seeds, tied with 1 other.",
    )


def test_rank_by_names_the_score_and_which_way_is_up():
    costs = {"info/cost": [[9] * 9 + [2], [1] * 9 + [3]]}
    run = tables({"lr": [1, 2], "eval_return": [0, 5]}, settings={"rank_by": "-info/cost"}, **costs)
    comparison = EnvComparison([run])
    assert [(x.group.label, x.score) for x in rank(comparison, comparison.groups("lr"))] == [
        ("lr = 1", 2),
        ("lr = 2", 3),
    ]
    assert "info/cost in the latest tenth" in comparison.scoring.sentence
    assert "lowest is best" in comparison.scoring.sentence
    # The training's number only stood in until there was an evaluation.
    run.summary["eval_info/cost"] = [7.0, 8.0]
    assert EnvComparison([run]).members.score.tolist() == [7, 8]
    assert EnvComparison([run], "eval_info/cost").members.score.tolist() == [7, 8]
    assert EnvComparison([run], "info/other").members.score.tolist() == [0, 5]


def test_a_slash_in_a_metrics_name_makes_no_policy_and_no_warning():
    names = ["a/episodes", "a/info/episodes", "a/info/x/sum", "a/rnd/lr", "a/schedule/lr", "a/lr"]
    run = tables({"seed": [0]}, **dict.fromkeys(names, ((1,),)))
    assert [run.series_of(name) for name in names] == [(name[2:], "a") for name in names]
    assert run.columns_of("lr") == {"a": "a/lr"}
    logged = [f"a/{x}" for x in ("episodes", "episode_return", "episode_length", "nonfinite_steps")]
    assert _is_sign("a/discarded", logged)
    for name in "a/info/discarded", "a/mine/discarded", "info/nonfinite_steps":
        assert not _is_sign(name, [*logged, name])


def test_an_environments_number_is_weighed_by_episodes():
    run = tables({"seed": [0]}, episodes=[[3, 1]], **{"info/won": [[1, 0]]})
    assert member_curves(run, ["info/won"], 1)[0].values["info/won", ""].tolist() == [0.75]


def test_a_schedule_has_the_values_that_were_used():
    used = {"a/episodes": 1, "a/lr": 2, "b/episodes": 1, "b/lr": 3, "a/schedule/clip": 4}
    given = {
        "pbt_lr": 9,
        "pbt_policies.b.lr": 9,
        "pbt_clip": 9,
        "pbt_extra.bonus": 5,
        "pbt_parent": 0,
    }
    swept = {name: [1] for name in ("lr", "policies.b.lr", "clip", "extra.bonus")}
    run = tables(swept, **{name: [[x]] for name, x in (used | given).items()})
    found = {name: x.item() for name, x in schedules(run, 0, 9).values.items()}
    assert found == {"lr of a": 2, "policies.b.lr": 3, "clip of a": 4, "extra.bonus": 5}

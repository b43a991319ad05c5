import itertools
import statistics

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from helpers import ROOT

from experiments.benchmarks import coverage
from purejaxppo.analysis import ancestry, stratified
from purejaxppo.analysis.comparison import EnvComparison
from purejaxppo.analysis.curves import SPEED, member_curves
from purejaxppo.analysis.findings import findings
from purejaxppo.analysis.leaderboards import split
from purejaxppo.analysis.ranking import best_member, leaders, rank, standings, verdict
from purejaxppo.analysis.schedules import schedules
from purejaxppo.analysis.statistics import estimate, probability_of_beating
from purejaxppo.analysis.tables import RunTables
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.runs.warnings import _counts_problems

NAN = np.nan
DIAGNOSTICS = RunDirectory(ROOT / "tests/stored/format-1/run").diagnostics
BY_HAND = {
    "mean": statistics.fmean,
    "iqm": lambda xs: statistics.fmean(sorted(xs)[len(xs) // 4 : len(xs) - len(xs) // 4]),
}


def tables(summary, name="run", settings=(), diagnostics=DIAGNOSTICS, **metrics):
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
    known = {"sweep": swept, "total_steps": 10 * count, "epochs": 4, **dict(settings)}
    return RunTables(name, known, summary, rows, diagnostics=diagnostics)


def only_study(comparison, *by):
    [study] = split(comparison, by).boards
    return study


def signs_in(run):
    return findings(EnvComparison([run]), run)


def scores_of(run, rank_by=None):
    return [row.score for row in EnvComparison([run], rank_by).rows]


@pytest.mark.parametrize("statistic", BY_HAND)
def test_a_bootstrap_matches_the_enumeration_of_every_resample(statistic):
    values = np.random.default_rng(0).lognormal(size=(6, 3))
    values[2:, 1], values[5, 2] = NAN, NAN
    for column, value, low, high in zip(
        values.T, *estimate(values, statistic, "bootstrap"), strict=True
    ):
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
def test_a_bootstrap_is_scipys(statistic, cut, seeds):
    values = np.sort(np.random.default_rng(1).normal(size=(seeds, 40)), axis=0)
    expected = scipy.stats.bootstrap(
        (values,), lambda x, axis: scipy.stats.trim_mean(x, cut, axis), n_resamples=2000,
        method="percentile", rng=0,
    )  # fmt: skip
    np.testing.assert_allclose(
        estimate(values, statistic, "bootstrap")[1:], expected.confidence_interval
    )


@pytest.mark.parametrize("seeds", [3, 5, 8])
def test_students_intervals_are_scipys(seeds):
    values = np.random.default_rng(seeds).normal(size=seeds)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    np.testing.assert_allclose(np.ravel(estimate(values[:, None], "mean")[1:]), expected)
    # Against a constant so long that it adds no variance, Yuen's test is that of one sample.
    expected = scipy.stats.ttest_ind(values, np.zeros(100), equal_var=False, trim=0.25)
    found = np.ravel(estimate(values[:, None], "iqm")[1:])
    np.testing.assert_allclose(found, expected.confidence_interval())


def test_the_mean_of_two_tasks_has_welchs_interval():
    first, second = np.array([0.1, 0.5, 0.6]), np.array([0.2, 0.9, 1.3, 2.0, 0.4])
    expected = scipy.stats.ttest_ind(first / 2, -second / 2, equal_var=False).confidence_interval()
    np.testing.assert_allclose(
        stratified.aggregate("mean", [first, second], "student")[1:], expected
    )


def test_a_profile_has_wilsons_interval_and_a_clean_sweep_is_no_certainty():
    tasks = [np.array([0.1, 0.7, 0.9]), np.array([0.2, 0.8, 0.6])]
    expected = scipy.stats.binomtest(4, 6).proportion_ci(method="wilson")
    found = stratified.profile(tasks, np.array(0.5), "student")
    np.testing.assert_allclose(found[1:], expected, atol=1e-3)
    value, low, high = stratified.improvement([x + 9 for x in tasks], tasks, "student")
    assert 0.5 < low < 0.8 and value == high == 1


@pytest.mark.parametrize("seeds", coverage.SEEDS)
def test_intervals_hold_the_truth_with_few_seeds_and_are_not_needlessly_wide(seeds):
    found = {name: coverage.in_one_task(name, "normal", seeds, 4000) for name in BY_HAND}
    found |= {
        f"{x} over tasks": coverage.over_tasks(x, "normal", seeds, 400) for x in coverage.OVER_TASKS
    }
    # With three seeds even the exact interval is twice as wide as if the variance were known.
    for name, (held, width) in found.items():
        assert held >= 0.9 and width < {3: 2.1, 5: 2, 8: 1.6}[seeds], name
    assert coverage.in_one_task("mean", "normal", seeds, 4000, "bootstrap")[0] < 0.9


def test_one_degree_of_freedom_gives_no_interval():
    seeds = np.array([[20.0], [150], [500], [500]])
    np.testing.assert_equal(estimate(seeds, "iqm"), ([325], [NAN], [NAN]))
    np.testing.assert_equal(estimate(seeds[1:3], "mean"), ([325], [NAN], [NAN]))
    assert np.isnan(stratified.aggregate("mean", [seeds[1:3, 0], np.ones(2)], "student").low)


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


def test_members_that_share_a_seed_count_once_and_a_diverged_one_spoils_the_score():
    summary = {
        "seed": [0, 1] * 4, "lr": [1.0] * 4 + [2.0] * 4, "clip": [0.1, 0.1, 0.2, 0.2] * 2,
        "eval_return": [1, 2, 3, 6, 50, 50, 50, 1e9], "diverged": [False] * 7 + [True],
    }  # fmt: skip
    comparison = EnvComparison([tables(summary, entropy=np.c_[summary["eval_return"]])])
    sound, broken = (place.group for place in rank(only_study(comparison, "lr")))
    assert (sound.label, sound.scores.tolist(), sound.score("mean")[0]) == ("lr = 1", [2, 4], 3)
    assert broken.diverged == 1 and np.isnan(broken.score("mean")[0])
    band = broken.band(comparison.curves(["entropy"], 9), ("entropy", ""), "mean")
    assert band.estimate.value.tolist() == [50]
    assert rank(only_study(comparison))[-1].group.label == "clip = 0.2, lr = 2"
    assert best_member(leaders(comparison)["run"])[0] == 4


def test_an_unfinished_score_counts_each_agent_of_a_shared_policy():
    returns = {"trio/episode_return": [[-10.0]], "solo/episode_return": [[1.0]]}
    counts = {"trio/episodes": [[3]], "solo/episodes": [[1]]}
    run = tables({"eval_return": [NAN]}, **returns, **counts)
    run.agents.update(trio=[3], solo=[1])
    assert scores_of(run) == [-29]


def test_runs_are_told_apart_by_the_settings_that_differ():
    same = {"gamma": 0.9, "tensorboard": True, "env_params": {"g": 1}}
    first = tables({"seed": [0]}, "a", same | {"hidden": [8]})
    second = tables({"seed": [0]}, "b", same | {"hidden": [9], "tensorboard": False})
    assert EnvComparison([first, second]).varied == ["hidden"]


def test_a_population_gets_no_interval():
    run = tables({"lr": [1.0, 2.0], "eval_return": [1, 3]}, settings={"pbt_every": 2})
    [group] = only_study(EnvComparison([run])).groups
    np.testing.assert_equal(group.score("mean"), [2, NAN, NAN])


def test_a_lineage_follows_copies_back_but_not_within_one_round():
    parents = [[0, 1, 0, 0], [1, 2, 1, 1], [2, 2, 0, 2]]
    metrics = tables({"seed": [0, 1, 2]}, pbt_parent=parents).metrics
    taken = ancestry.copies(metrics)
    assert ancestry.lineage(taken, 2, np.array([10, 20, 30, 40])).tolist() == [1, 0, 2, 2]
    tree = ancestry.descent(metrics, 2).set_index(["step", "member"])
    assert tree[tree.is_ancestor].index.tolist() == [(0, 1), (10, 0), (20, 2)]
    assert tree.pbt_parent[10].tolist() == [1, 2, 2]
    assert tree[~tree.has_heirs].index.tolist() == [(0, 0), (10, 2)]
    assert tree.end[20].tolist() == [40] * 3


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
        ("episode_return", [0] + [100] * 14 + [10] * 5, "fell more than halfway back"),
        ("episode_return", [NAN] * 20, "No episode has ended"),
    ],
)
def test_trouble_gets_one_sentence_that_names_the_member(metric, curve, words):
    metrics = {name: [own, curve if name == metric else own] for name, own in HEALTHY.items()}
    if metric != "episode_return":
        metrics["episode_return"][1] = [20, 21] * 10
    [sentence] = signs_in(tables({"gamma": [0.9, 0.5]}, **metrics))
    assert words in sentence
    assert "member 1 (gamma = 0.5)" in sentence


STUCK = HEALTHY | {"explained_variance": [-0.1] * 20, "episode_return": [20, 21] * 10}


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"episode_return": HEALTHY["episode_return"], "entropy": [0.7] + [0.01] * 19}, {}),
        ({}, {"total_steps": 10_000}),
        ({"explained_variance": [1] * 20, "episode_return": [20, 21, 45] + [20] * 17}, {}),
        ({}, {"init_from": "/runs/solved"}),
        ({"approx_kl": [0] * 20}, {"frozen": True}),
    ],
)
def test_no_trouble_is_seen_in_a_run_that_learns_has_just_begun_or_has_no_need(changes, settings):
    metrics = {name: [curve] for name, curve in (STUCK | changes).items()}
    assert signs_in(tables({"seed": [0]}, settings=settings, **metrics)) == []


def test_one_cause_gets_one_sentence():
    metrics = {name: [curve] for name, curve in (STUCK | {"approx_kl": [0] * 20}).items()}
    [sentence] = signs_in(tables({"seed": [0]}, **metrics))
    assert sentence.startswith("The policy hardly moves")


def test_an_algorithms_own_signs_concern_its_members_alone():
    sign = {"metric": "q", "when": "runs_away", "limit": 100, "says": "Q explodes in {who}."}
    own = {"mine.py": {"signs": [sign | {"advice": ["lower gamma", "raise unknown"]}]}, "ppo": {}}
    metrics = {"q": [2.0 ** np.arange(20)] * 2, "episode_return": [HEALTHY["episode_return"]] * 2}
    run = tables({"algorithm": ["ppo", "/x/mine.py"]}, diagnostics=own, **metrics)
    assert signs_in(run) == ["Q explodes in member 1 (algorithm = mine.py). Try to lower gamma."]


def test_a_gaussians_falling_entropy_is_no_trouble():
    gaussian = {"entropy": [np.linspace(1.4, -2, 20)], "action_std": [np.linspace(1, 0.1, 20)]}
    run = tables({"seed": [0]}, episode_return=[[1] * 20], **gaussian)
    assert signs_in(run) == []


@pytest.mark.parametrize("scores", [[9, 1, 1], [1, 1, 9]])
@pytest.mark.parametrize(
    ("settings", "advice"),
    [({}, "Try to lower lr or lower epochs."), ({"epochs": 1}, "Try to lower lr.")],
)
def test_advice_comes_from_the_troubled_members_alone(scores, settings, advice):
    metrics = {name: np.array([own] * 3) for name, own in HEALTHY.items()}
    metrics["approx_kl"][1] = 0.2
    run = tables({"lr": [0.001, 0.01, 0.1], "eval_return": scores}, settings=settings, **metrics)
    [sentence] = signs_in(run)
    assert sentence.partition("0.05. ")[2] == advice


def test_no_sign_comes_and_goes_while_a_run_trains():
    """The KL's median crosses its limit again and again, and the return dips for a while."""
    kl = [0.2, 0.2, 0.01, 0.01] * 10
    returns = [0] * 3 + [100] * 17 + [10] * 10 + [100] * 10
    seen = []
    for count in range(1, 40):
        metrics = {"approx_kl": [kl[:count]], "episode_return": [returns[:count]]}
        seen.append(signs_in(tables({"seed": [0]}, settings={"total_steps": 400}, **metrics)))
    assert [key for key, _ in itertools.groupby(map(len, seen))] == [0, 1]


def test_a_sign_may_test_the_mean():
    sign = {"metric": "cut", "when": "mean_above", "limit": 0.1, "says": "Much is cut in {who}."}
    metrics = {"cut": [[0] * 17 + [1] * 3], "episode_return": [HEALTHY["episode_return"]]}
    run = tables({"seed": [0]}, diagnostics={"ppo": {"signs": [sign]}}, **metrics)
    assert signs_in(run) == ["Much is cut in the only member."]


def test_a_verdict_names_both_sides_the_run_and_the_steps():
    def judged(*scores):
        seeds = len(scores[0])
        summary = {"seed": [*range(seeds)] * 3, "lr": np.repeat([1, 2, 3], seeds)}
        run = tables(summary | {"eval_return": np.ravel(scores)}, entropy=np.ones((3 * seeds, 2)))
        comparison = EnvComparison([run])
        sentence = verdict(standings(rank(only_study(comparison, "lr")))).sentence
        assert sentence.startswith("After 20 steps in the run “run”, ")
        return sentence.partition(", ")[2], *best_member(leaders(comparison)["run"])

    assert judged([90, -90, 0], [50, 51, 52], [10, 11, 12]) == (
        "“lr = 2” (51.00) leads “lr = 1” (0.00), but their 95% intervals overlap, so there is no "
        "clear winner.",
        5,
        "These settings have the run's best mean score. It is the best of 3 seeds.",
    )
    assert judged([1, 2, 3], [50, 51, 52], [10, 11, 12])[0] == (
        "“lr = 2” (51.00) beats “lr = 3” (11.00), and its 95% interval overlaps no other."
    )
    assert "2 seeds give no interval" in judged([1, 2], [50, 51], [3, 4])[0]
    assert judged(*[[5, 5]] * 3) == (
        "“lr = 1” and “lr = 2” tie at 5.000.",
        0,
        "These settings tie with 2 others for the run's best mean score. "
        "It is the best of 2 seeds, tied with 1 other.",
    )


def test_rank_by_names_the_score_and_which_way_is_up():
    costs = {"info/cost": [[9] * 9 + [2], [1] * 9 + [3]]}
    run = tables({"lr": [1, 2], "eval_return": [0, 5]}, settings={"rank_by": "-info/cost"}, **costs)
    comparison = EnvComparison([run])
    assert [(x.group.label, x.score) for x in rank(only_study(comparison, "lr"))] == [
        ("lr = 1", 2),
        ("lr = 2", 3),
    ]
    assert "info/cost in the last tenth" in only_study(comparison).sentence
    assert "lowest is best" in only_study(comparison).sentence
    # The training's number only stood in until there was an evaluation.
    run.summary["eval_info/cost"] = [7.0, 8.0]
    assert scores_of(run) == [7, 8]
    assert scores_of(run, "eval_info/cost") == [7, 8]
    assert scores_of(run, "info/other") == [0, 5]


def test_a_further_evaluation_is_a_metric_like_any_other():
    names = "eval_hard/return", "eval_hard/info/episodes", "eval_hard/episodes"
    run = tables({"seed": [0, 1]}, **dict.fromkeys(names, ((1, 2), (3, 4))))
    assert run.players == [] and {*names} < {*EnvComparison([run]).metrics()}
    assert scores_of(run, "eval_hard/return") == [2, 4]
    run.summary["eval_hard/return"], run.summary["eval_hard/info/cost"] = [7.0, 8.0], [1.0, 5.0]
    assert scores_of(run, "eval_hard/return") == [7, 8]
    assert rank(only_study(EnvComparison([run], "-eval_hard/info/cost")))[0].score == 3


def test_a_slash_in_a_metrics_name_makes_no_policy_and_no_warning():
    names = ["a/episodes", "a/info/episodes", "a/info/x/sum", "a/rnd/lr", "a/schedule/lr", "a/lr"]
    run = tables({"seed": [0]}, **dict.fromkeys(names, ((1,),)))
    assert [run.series_of(name) for name in names] == [(name[2:], "a") for name in names]
    assert run.columns_of("lr") == {"a": "a/lr"}
    logged = [f"a/{x}" for x in ("episodes", "episode_return", "episode_length", "nonfinite_steps")]
    assert _counts_problems("a/discarded", logged)
    for name in "a/info/discarded", "a/mine/discarded", "info/nonfinite_steps":
        assert not _counts_problems(name, [*logged, name])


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

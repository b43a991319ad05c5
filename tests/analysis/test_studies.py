"""Like is compared with like, however many studies a folder holds."""

import itertools
import re
import shutil

import folders
import numpy as np
import pandas as pd
import pytest
from folders import STEPS, noisy, scored

import purejaxppo as pj
from experiments.benchmarks.invented_run import invent_run
from purejaxppo.runs.directory import RunDirectory


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return folders.mixed(tmp_path_factory.mktemp("mixed"))


def ranking(runs, **how):
    table = pj.compare(runs, **how).table()
    return table, " ".join([table.attrs["caption"], *table.attrs["notes"]])


@pytest.mark.parametrize("name", ["improvement", "aggregates", "tasks"])
def test_unrelated_runs_change_nothing_in_a_study_over_tasks(mixed, name):
    among, alone = (pj.compare(runs).table(name) for runs in (mixed, mixed / "study"))
    pd.testing.assert_frame_equal(among, alone)
    assert "“stopped” and “sweep”" in " ".join(among.attrs["notes"])


@pytest.mark.parametrize(
    ("run", "by"),
    [("study", "objective"), ("sweep", "lr"), ("sweep", "clip"), ("algorithms", "algorithm")],
)
def test_a_setting_is_judged_by_the_run_that_sweeps_it(mixed, run, by):
    table, caption = ranking(mixed, by=by, env="CartPole-v1")
    own = pj.load(mixed / run).summary if run != "study" else pj.load(mixed / run).summary[10:20]
    means = own.groupby(by).eval_return.mean().sort_values(ascending=False)
    table = table[table.runs == run]
    assert dict(zip(table[by], table["mean"], strict=True)) == pytest.approx(means.to_dict())
    assert "“population”" in caption and f"in the run “{run}”" in caption


def test_a_population_and_a_stopped_run_get_no_rank_and_move_none(mixed):
    among, caption = ranking(mixed, env="CartPole-v1")
    kept = [mixed / name for name in ("algorithms", "study", "sweep")]
    alone, _ = ranking(kept, env="CartPole-v1")
    columns = ["rank", "run", "mean", "mean_low", "seeds", "beats_first"]
    pd.testing.assert_frame_equal(among[columns][1:-1].reset_index(drop=True), alone[columns])
    assert among.run.iloc[[0, -1]].tolist() == ["population", "stopped"]
    assert among.study.iloc[-1] == "after 6,144 steps (unfinished)"
    assert among["rank"].iloc[[0, -1]].isna().all() and np.isnan(among.mean_low[0])
    assert "There are several rankings" in caption


def test_a_short_trial_stands_beside_the_study_under_its_name(tmp_path):
    alone = pj.compare(folders.study(tmp_path / "study")).table("aggregates")
    sweep = {"env": folders.TASKS, "objective": ["clip", "dpo"]}
    scored(tmp_path / "debug", noisy([9, 1] * 3, 3, spread=1), 2, seeds=3, sweep=sweep)
    both = pj.compare(tmp_path).table("aggregates")
    pd.testing.assert_frame_equal(both.drop(columns="study")[:2], alone)
    assert both.study.unique().tolist() == [
        "“study” by objective, on 3 tasks after 12,288 steps",
        "“debug” by objective, on 3 tasks after 2,048 steps",
    ]
    verdict = (
        r"after 2,048 steps in the run “debug”, “objective = clip” \S+ beats “objective = dpo”"
    )
    assert re.search(verdict, both.attrs["caption"])
    with pytest.raises(pj.UsageError, match=r"Choose one with study=.* 2: “debug”"):
        pj.compare(tmp_path).plot("aggregates")
    for study in 1, "“study”", "12,288":
        pd.testing.assert_frame_equal(pj.compare(tmp_path, study=study).table("aggregates"), alone)


def test_tasks_may_have_budgets_of_their_own_beside_trials_and_longer_runs(tmp_path):
    def train(name, env, iterations):
        scores = noisy([10, 20], 3, iterations)
        scored(tmp_path / name, scores, iterations, env=env, seeds=3, sweep={"clip": [0.1, 0.2]})

    for iterations, env in enumerate(folders.TASKS, 2):
        train(env, env, iterations)
    alone = pj.compare(tmp_path).table("aggregates")
    train("longer", folders.TASKS[0], 9)
    assert {*alone.iqm} < {*pj.compare(tmp_path).table("aggregates").iqm}
    shutil.rmtree(tmp_path / "longer")
    for env in folders.TASKS:
        train(f"debug/{env}", env, 1)
    pd.testing.assert_frame_equal(pj.compare(tmp_path, study=1).table("aggregates"), alone)


def test_a_repeated_sweep_is_shown_alone_and_pooled_and_each_names_its_runs(tmp_path):
    scored(tmp_path / "a", [1, 2, 11, 12], seeds=2, sweep={"lr": [1, 2]})
    scored(tmp_path / "b", [3, 4, 13, 14], seeds=2, seed=2, sweep={"lr": [1, 2]})
    table, caption = ranking(tmp_path, by="lr")
    assert table.query("rank == 1")[["runs", "seeds", "mean"]].to_numpy().tolist() == [
        ["a and b", 4, 12.5],
        ["a", 2, 11.5],
        ["b", 2, 13.5],
    ]
    assert "in the runs “a” and “b”, “lr = 2” (12.50) beats" in caption


def test_one_lucky_seed_is_listed_first_and_is_said_to_have_no_rank(tmp_path):
    scores = [-695, -696, -697, -900, -901, -902]
    scored(tmp_path / "sweep", scores, seeds=3, sweep={"lr": [1, 2]})
    scored(tmp_path / "solo", [-164])
    table, caption = ranking(tmp_path)
    assert table["mean"].tolist() == [-164, -696, -901] and pd.isna(table["rank"][0])
    assert "; “solo” (−164.0) has the best score, but one seed has no rank." in caption


def test_a_method_with_a_diverged_seed_has_no_score(tmp_path):
    scores = [100, 100, np.nan, 1, 2, 3]
    table, caption = ranking(scored(tmp_path, scores, seeds=3, sweep={"lr": [1, 2]}))
    numbers = table[["lr", "mean", "diverged"]].astype(float)
    np.testing.assert_array_equal(numbers, [[2, 2, 0], [1, np.nan, 1]])
    assert "only “lr = 2” has a score from all of its seeds" in caption


def test_the_table_of_runs_has_only_what_the_user_varied(tmp_path):
    folders.algorithms(tmp_path / "both")
    folders.algorithms(tmp_path / "other", ["pqn"], [5], gamma=0.5)
    table = pj.compare(tmp_path).table("runs")
    assert table.loc[:, "devices":].columns[1:].tolist() == ["algorithm", "gamma"]
    assert table.algorithm.tolist() == ["ppo and pqn", "pqn"]


def test_another_runs_rank_by_scores_no_other_run(tmp_path):
    scored(tmp_path / "a", [1, 2, 8, 9], seeds=2, sweep={"clip": [0.1, 0.2]})

    def edit(metrics, outcomes, manifest):
        outcomes["eval_info/cost"] = np.array([5.0, 6.0])

    invent_run(tmp_path / "b", 12, edit, seeds=2, rank_by="-info/cost")
    table, _ = ranking(tmp_path)
    assert table["mean"].tolist() == [8.5, 1.5, 5.5]
    assert table.study[2] == "after 12,288 steps (by eval_info/cost)"


def test_a_run_in_which_all_diverged_ranks_last_among_its_like(tmp_path):
    for env in folders.TASKS[:2]:
        scored(tmp_path / "sound" / env, [1, 2], env=env)
        scored(tmp_path / "broken" / env, [np.nan] * 2, env=env, lr=9)
    results = pj.compare(tmp_path)
    assert "study" not in results.table()
    assert results.table("aggregates")["mean"].tolist() == [0.5, 0]


def test_each_task_of_one_run_has_its_own_curves(tmp_path):
    sweep = {"env_params.gravity": [5.0, 9.0], "lr": [1, 2]}
    run = pj.load(scored(tmp_path, [1, 2, 30, 40], seeds=1, sweep=sweep))
    [ax] = run.plot(by="lr").axes
    assert [line.get_ydata()[-1] for line in ax.lines] == [1, 2, 30, 40]
    assert "env_params.gravity = 9" in ax.get_legend().get_texts()[-1].get_text()


def test_unequal_lengths_get_no_verdict_unless_length_is_the_question(tmp_path):
    scored(tmp_path / "short", [1, 2, 3], objective="dpo")
    scored(tmp_path / "long", [91, 92, 93], 24)
    for by in None, "objective", "run":
        table, caption = ranking(tmp_path, by=by)
        assert table["rank"].isna().all() and "beats" not in caption and table.steps.nunique() == 2
    scored(tmp_path / "middle", [41, 42, 43], 18)
    table, caption = ranking(tmp_path, by="total_steps")
    assert table.total_steps.tolist() == [24 * 1024, 18 * 1024] and ") beats “" in caption


def test_rounding_to_whole_rollouts_is_no_difference_in_length(tmp_path):
    scored(tmp_path / "fine", [1, 2], total_steps=STEPS + 1000)
    coarse = scored(tmp_path / "coarse", [51, 52], total_steps=STEPS + 1000, num_envs=40)
    for path in (coarse / "metrics").glob("*.parquet"):
        table = pd.read_parquet(path).query("step <= 2048")
        table.assign(step=5 * table.step).to_parquet(path)
    assert ranking(tmp_path)[0]["rank"].tolist() == [1, 2]


def test_one_seed_gives_scores_and_no_verdict(tmp_path):
    sweep = {"env": folders.TASKS[:2], "clip": [0.1, 0.2]}
    results = pj.compare(scored(tmp_path, [1, 9, 2, 8], seeds=1, sweep=sweep))
    table = results.table()
    assert table["mean"].tolist() == [9, 1, 8, 2] and table["rank"].isna().all()
    assert "one seed has no rank" in table.attrs["caption"]
    assert r"\textbf" not in results.save("ranking", tmp_path / "r.tex").read_text()
    assert results.table("improvement").empty and results.table("beats").empty


def test_the_matched_part_is_compared_and_the_rest_is_named(tmp_path):
    scored(tmp_path / "a", [1, 2, 3, 4, 900, 900], seeds=2, sweep={"lr": [1, 2, 3]})
    scored(tmp_path / "b", [11, 12, 13, 14], seeds=2, sweep={"lr": [1, 2]}, objective="dpo")
    table, caption = ranking(tmp_path, by="objective")
    assert (table.objective.tolist(), table["mean"].tolist()) == (["dpo", "clip"], [12.5, 2.5])
    assert "Left out: 2 members of “a”, because of a difference in lr" in caption
    assert "pools the same values of lr" in caption


@pytest.mark.parametrize(("more", "means"), [([], [53, 52]), ([900], [3, 2, 368, 103])])
def test_separate_runs_pool_only_where_they_balance(tmp_path, more, means):
    grid = itertools.product(["clip", "dpo"], [1, 2])
    by_run = [1, 3], [101, 103, *more], [2, 4], [102, 104]
    for (objective, lr), scores in zip(grid, by_run, strict=True):
        scored(tmp_path / f"{objective}{lr}", scores, objective=objective, lr=lr)
    assert sorted(ranking(tmp_path, by="objective")[0]["mean"]) == sorted(means)


def test_seeds_in_separate_runs_are_pooled(tmp_path):
    for seed in range(3):
        scored(tmp_path / f"{seed}", [seed], seed=seed)
    scored(tmp_path / "other", [50], gamma=0.5)
    table, _ = ranking(tmp_path, by="nothing")
    assert table[["mean", "seeds"]].to_numpy().tolist() == [[50, 1], [1, 3]]


def test_where_nothing_matches_the_settings_are_named(tmp_path):
    for env in folders.TASKS[:2]:
        scored(tmp_path / "old" / env, [1, 2], env=env)
        scored(tmp_path / "new" / env, [71, 72], env=env, objective="dpo", gamma=0.5)
    table, caption = ranking(tmp_path, by="objective")
    assert table["rank"].isna().all() and table["mean"].tolist() == [71.5, 1.5] * 2
    assert "No verdict: the runs that differ in objective also differ in gamma" in caption
    with pytest.raises(pj.UsageError, match="also differ in gamma"):
        pj.compare(tmp_path, by="objective").table("improvement")
    # Named as a whole, each is a method with all its settings.
    named = pj.compare(tmp_path, by="folder").table("improvement")
    assert named.probability.tolist() == [1]
    assert "also differ in gamma and objective" in " ".join(named.attrs["notes"])


def test_two_sweeps_of_one_setting_are_two_studies(tmp_path):
    scored(tmp_path / "a", [1, 2, 31, 32], seeds=2, sweep={"lr": [1, 2]})
    scored(tmp_path / "b", [91, 92, 1, 2], seeds=2, sweep={"lr": [1, 2]}, gamma=0.5)
    table, _ = ranking(tmp_path, by="lr")
    assert table.query("rank == 1")[["lr", "mean"]].to_numpy().tolist() == [[2, 31.5], [1, 91.5]]


def test_a_random_search_shows_trends_in_its_own_ranges_and_gives_no_verdict(tmp_path):
    sweep = {"lr": "log:1e-4..1e-2", "clip": "0.1..0.5"}
    search = invent_run(tmp_path / "search", 2, seeds=2, sweep=sweep, samples=20)
    scored(tmp_path / "other", [5, 6], 2, lr=7)
    table, caption = ranking(tmp_path, by="lr")
    pd.testing.assert_frame_equal(table, ranking(search, by="lr")[0])
    assert len(table) == 5 and table["rank"].isna().all() and "also differ in clip" in caption


def test_algorithms_come_with_their_own_settings_in_one_sweep_or_in_several_runs(tmp_path):
    envs, names = folders.TASKS[:2], ("ppo", "pqn", "/x/mine.py")
    together = folders.algorithms(tmp_path / "together", names, (100, 300, 200), envs=envs)
    for name, mean in zip(names, (100, 300, 200), strict=True):
        folders.algorithms(tmp_path / "apart" / name[-3:].strip("."), [name], [mean], envs=envs)
    scored(tmp_path / "apart/unrelated", noisy([900, 900], 4), seeds=4, sweep={"clip": [0.1, 0.2]})
    for runs in together, tmp_path / "apart":
        table, caption = ranking(runs, by="algorithm", env="CartPole-v1")
        table = table[table.runs != "unrelated"]
        assert table.algorithm.tolist() == ["pqn", "mine.py", "ppo"]
        assert table["mean"].round(-2).tolist() == [300, 200, 100] and "epsilon" in caption
        over_tasks = pj.compare(runs).table("aggregates")
        assert over_tasks.method.tolist() == [f"algorithm = {x}" for x in table.algorithm]
    assert "lr" not in ranking(together, env="CartPole-v1")[0]  # it follows from the algorithm


@pytest.mark.parametrize("in_algorithms_table", [False, True])
def test_planned_steps_is_not_shown_as_a_setting_that_differs(tmp_path, in_algorithms_table):
    for name, planned_steps, lr in [("old", 0, 1e-3), ("new", STEPS, 2e-3)]:
        directory = RunDirectory(scored(tmp_path / name, [1, 2, 3]))
        stored = {"planned_steps": planned_steps, "lr": lr}
        if in_algorithms_table:
            stored = {"algorithms": {"ppo": stored}}
        directory.manifest["experiment"] |= stored
        directory.save_manifest()

    runs = pj.compare(tmp_path).table("runs")
    assert "lr" in runs and "planned_steps" not in runs
    _, caption = ranking(tmp_path, by="run")
    assert "The methods also differ in lr." in caption


def test_seeds_that_train_in_turn_are_all_read_where_the_slowest_is(tmp_path):
    def edit(metrics, outcomes, manifest):
        outcomes["eval_return"] = np.array([100, 300, np.nan])
        metrics["episode_return"][:] = np.outer([1, 2, 3], [1, 10, 100])

    run = invent_run(tmp_path, 3, edit, seeds=3)
    for path in (run / "metrics").glob("*.parquet"):
        pd.read_parquet(path).query("member < 2 or step <= 2048").to_parquet(path)
    table, caption = ranking(run)
    assert table[["mean", "seeds", "steps"]].to_numpy().tolist() == [[20, 3, 2048]]
    assert "the last of its seed 2" in caption

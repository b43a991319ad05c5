"""Scores and curves from outside, alone and beside runs."""

import io
import re
import shutil
import sys

import folders
import numpy as np
import pandas as pd
import pytest
from folders import STEPS, outside_scores
from helpers import ROOT
from tensorboardX import SummaryWriter

import purejaxppo as pj
from purejaxppo import cli

CLEAN = "method,task,seed,step,score\nMy λ,Maze,0,50000,1490.25\nMy λ,Maze,1,50000,-0.125\n"
HEADS = "method,task,seed,score\n"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return folders.study(tmp_path_factory.mktemp("runs") / "study")


def test_outside_curves_are_read_where_the_runs_end_and_join_every_table(study, tmp_path):
    results = pj.compare(
        [study, outside_scores()], baselines=dict.fromkeys(folders.TASKS, (0, 100))
    )
    table = results.table().query("environment == 'CartPole-v1' and study == 'after 12,288 steps'")
    table, notes = table.set_index("run"), " ".join(table.attrs["notes"])
    assert table["mean"][["SB3 (outside)", "CleanRL (outside)"]].tolist() == [183, 195]
    assert table["rank"].tolist() == [1, 2, 3, 4]
    assert "The table of “CleanRL (outside)” doesn't say after how many" in notes
    assert "No run has these tasks of the outside scores: “Cartpole-v0”." in notes

    means = results.table("aggregates").set_index("method")["mean"]
    assert len(means) == 4 and means["SB3 (outside)"] == pytest.approx((73 + 183 + 43) / 300)
    assert "\nSB3 & " in results.save("aggregates", tmp_path / "a.tex").read_text()
    curve = results.table("curves").query(
        "environment == 'Acrobot-v1' and 'SB3 (outside)' == group"
    )
    np.testing.assert_allclose(curve["mean"], 70 * curve.step / STEPS + 3)
    assert "SB3 (outside)" in [text.get_text() for text in results.plot().legends[0].get_texts()]


def test_a_curve_that_ends_too_soon_is_said_to_differ(study):
    short = outside_scores().query(f"step <= {STEPS // 2}")
    results = pj.compare([study, short])
    last = results.table().iloc[-1]
    assert (last.run, last.study) == ("SB3 (outside)", "after 6,144 steps")
    assert pd.isna(last["rank"])
    notes = results.table("aggregates").attrs["notes"]
    assert "Left out, for lack of a score on every task: “SB3 (outside)”." in notes


def curves(method, ends, level, task="CartPole-v1", every=10_000):
    """The score is `level` at 100,000 steps, and rises in a straight line."""
    rows = [
        (method, task, seed, step, level * step / 100_000 + seed)
        for seed, end in enumerate(ends)
        for step in range(every, end + 1, every)
    ]
    return pd.DataFrame(rows, columns=["method", "task", "seed", "step", "score"])


def test_a_short_seed_makes_no_false_winner_and_is_named():
    ragged, whole = curves("A", [100_000] * 7 + [20_000], 100), curves("B", [100_000] * 8, 200)
    table = pj.compare([ragged, whole]).table()
    assert table[["run", "steps", "mean"]].to_numpy().tolist() == [
        ["B (outside)", 100_000, 203.5],
        ["B (outside)", 20_000, 43.5],
        ["A (outside)", 20_000, 23.5],
    ]
    assert "after 20,000 steps, “B (outside)” (43.50) beats “A (outside)”" in table.attrs["caption"]
    assert any("seed 7 stops at 20,000" in note for note in table.attrs["notes"])


def test_a_score_between_two_points_is_called_what_it_is(study):
    table = pj.compare([study, curves("A", [20_000] * 3, 1000)], env="CartPole-v1").table()
    [score] = table["mean"][(table.run == "A (outside)") & (table.steps == STEPS)]
    assert score == pytest.approx(123.88)
    assert "Outside scores are as their table gives them" in table.attrs["caption"]
    note = "At 12,288 steps, “A (outside)” is interpolated between its scores at 10,000 and 20,000."
    assert note in table.attrs["notes"]


def test_outside_methods_that_lack_a_task_take_none_from_us(study):
    theirs = [curves(x, [20_000] * 3, 1000, task) for x in "AB" for task in folders.TASKS[:2]]
    among, alone = (pj.compare(runs).table("aggregates") for runs in ([study, *theirs], study))
    pd.testing.assert_frame_equal(among, alone)
    assert "“A (outside)” and “B (outside)”" in " ".join(among.attrs["notes"])
    fewer = pj.compare([study, *theirs], env=folders.TASKS[:2]).table("aggregates")
    assert len(fewer) == 4


def test_one_method_of_ours_compares_with_outside_ones_despite_other_runs(tmp_path):
    folders.scored(tmp_path / "main", range(6), seeds=2, sweep={"env": folders.TASKS})
    folders.scored(tmp_path / "trial", [1, 2], gamma=0.5)
    table = pj.compare([tmp_path, outside_scores()]).table("tasks")
    assert {*table.method} == {"main", "SB3 (outside)", "CleanRL (outside)"}
    assert {*table.task} == {*folders.TASKS}


def test_the_command_takes_a_table_alone(tmp_path, capsys):
    outside_scores().to_csv(file := tmp_path / "scores.csv")
    assert cli.main(["compare", str(file), "--show", "improvement"]) == 0
    assert capsys.readouterr().out.split()[3:8] == [
        "SB3",
        "(outside)",
        "CleanRL",
        "(outside)",
        "1.00",
    ]
    assert cli.main(["report", str(file), "--out", str(tmp_path / "r.html")]) == 0


def test_the_manuals_recipes_read_the_files_of_sb3_and_cleanrl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in 1, 2:
        (folder := tmp_path / f"sb3/Acrobot-v1/{seed}").mkdir(parents=True)
        results = np.array([[0, 1], [seed, 9]]).reshape((2, 2, 1)[: 1 + seed])
        np.savez(folder / "evaluations", timesteps=[10_000, 20_000], results=results)
        with SummaryWriter(f"cleanrl/runs/Acrobot-v1__ppo__{seed}__1700000000") as writer:
            for step, score in (400, 0), (10_400, seed), (19_600, 29), (19_600, 30):
                writer.add_scalar("charts/episodic_return", score, step)
    text, names = (ROOT / "docs/comparing.md").read_text(), {}
    for code in re.findall(r"^```py\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(code, names)
    table = pj.compare(["sb3.csv", "cleanrl.csv"]).table()
    assert table.run.tolist() == ["CleanRL ppo (outside)", "SB3 (outside)"]
    assert table["mean"].tolist() == pytest.approx([60.5 / 3, 5.25])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMethod;Task;Seed;Step;Score\r\n"
        "My λ;Maze;0;50.000;1.490,25\r\nMy λ;Maze;1;50.000;-0,125\r\n;;;;\r\n",
        "Results\n\nscore,note,step,seed,task,method\n"
        '"1,490.25",,"50,000",0.0, Maze ,My λ\n−0.125,ok,5E+04,1.0,Maze,My λ\n',
        CLEAN.replace(",", "\t").replace("\n", "\r"),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it_gives_the_clean_result(tmp_path, text):
    (tmp_path / "clean.csv").write_text(CLEAN)
    (tmp_path / "saved.csv").write_bytes(text.encode())
    clean, saved = (pj.compare(tmp_path / x).table("curves") for x in ("clean.csv", "saved.csv"))
    assert clean[["step", "mean"]].to_numpy().tolist() == [[50_000, 745.0625]]
    pd.testing.assert_frame_equal(saved, clean)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("method,task,score\nA,Maze,1\n", "no column named seed"),
        ('#{"t_start": 1.5, "env_id": "A"}\nr,l,t\n9,9,0.1\n', "named method, task, seed or score"),
        (HEADS, "no rows"),
        (HEADS + "A,Maze,0,1\nA,Maze,1,\n", "Line 3 .* has no score"),
        (HEADS + "A,Maze,0,#DIV/0!\n", "'#DIV/0!' as its score"),
        (HEADS + "A,Maze,0,1\n,Maze,1,2\n", "Line 3 .* has no method"),
        (HEADS + "A,Maze,0,1\nA,Maze,0.0,2\n", "Line 3 .* a second score"),
        (HEADS + 'A,Maze,0,"1,200"\n', "thousands or decimals"),
        ("method,task,seed,step,score\nA,Maze,0,0.5,1\n", "whole environment steps"),
        ("method,task,seed,step,score\nA,Maze,0,5,1\nA,Maze,1,,1\n", "Line 3 .* has no step"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, text, words):
    (tmp_path / "scores.csv").write_text(text)
    with pytest.raises(pj.UsageError, match=words):
        pj.compare(tmp_path / "scores.csv")


def test_a_dataframe_may_have_an_index_and_seeds_that_are_names(tmp_path):
    table = pd.DataFrame({"method": "A", "task": "Maze", "seed": ["x", "y"], "score": [1.234, 3]})
    assert pj.compare(table.set_index(["method", "task"])).table()["mean"][0] == 2.117
    with pytest.raises(pj.UsageError, match="Row 1 of the table has no score"):
        pj.compare(table.assign(score=[1, np.nan]))
    with pytest.raises(pj.UsageError, match="There is no file"):
        pj.compare(tmp_path / "missing.csv")


def test_the_manuals_recipe_reads_what_stable_baselines3_itself_wrote(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/analysis/sb3", tmp_path / "sb3")
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/comparing.md").read_text()
    exec(re.findall(r"^```py\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[0], {})
    table = pj.compare("sb3.csv").table("seeds").query("step == 512")
    # As EvalCallback itself reported them.
    expected = pd.read_csv("sb3/last_mean_reward.csv")
    assert table.task.tolist() == expected.task.tolist()
    np.testing.assert_allclose(table.score, expected.last_mean_reward)
    with pytest.raises(pj.UsageError, match="no column named method, task, seed or score"):
        pj.compare("sb3/CartPole-v1/0/monitor.csv")
    with pytest.raises(pj.UsageError, match="turn it into a CSV file"):
        pj.compare("sb3/CartPole-v1/0/evaluations.npz")


def test_names_that_look_alike_are_one_name():
    names = ["Mon mod\u00e8le", "Mon\u00a0mod\u00e8le", "Mon  mode\u0300le\u200b"]
    tasks = ["A b", "A\u202fb", "A b"]
    table = pd.DataFrame({"method": names, "task": tasks, "seed": [0, 1, 2], "score": [1, 2, 6]})
    assert pj.compare(table).table()[["mean", "seeds"]].to_numpy().tolist() == [[3, 3]]


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_the_command_prints_where_the_output_is_not_utf8(tmp_path, monkeypatch, encoding):
    (tmp_path / "scores.csv").write_text(CLEAN.replace("1490.25", "-3"))
    for name in "stdout", "stderr":
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), encoding))
    assert cli.main(["compare", str(tmp_path / "scores.csv")]) == 0
    printed = sys.stdout.buffer.getvalue().decode(encoding)
    assert "-1.56" in printed and r"My \u03bb" in printed

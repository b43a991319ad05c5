"""Tables and figures for a paper, against computations that share no code with them."""

import csv
import itertools
import random
import re
import statistics
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from folders import TASKS, algorithms, scored

import purejaxppo as pj
from purejaxppo import cli
from purejaxppo.analysis import aggregates, stratified
from purejaxppo.analysis.baselines import read_baselines

BASELINES = {"Acrobot-v1": (-500, -100), "CartPole-v1": (20, 500), "Pendulum-v1": (-1200, -200)}
# By method: [tasks, seeds]. Rounded, some tie.
NORMALISED = {
    method: np.random.default_rng(i).normal(level, 0.3, (3, 5)).round(1)
    for i, (method, level) in enumerate({"clip": 0.8, "spo": 0.5}.items())
}
BY_HAND = {
    "iqm": lambda tasks: scipy.stats.trim_mean([*itertools.chain(*tasks)], 0.25),
    "median": lambda tasks: statistics.median(map(statistics.fmean, tasks)),
    "mean": lambda tasks: statistics.fmean(itertools.chain(*tasks)),
    "optimality_gap": lambda tasks: statistics.fmean(max(1 - x, 0) for t in tasks for x in t),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two objectives on three tasks, with a learning rate that was tuned for each task."""
    folder = tmp_path_factory.mktemp("paper")
    for method, (t, env) in itertools.product(NORMALISED, enumerate(BASELINES)):
        low, high = BASELINES[env]
        scores = low + NORMALISED[method][t] * (high - low)
        scored(folder / method / env, scores, env=env, objective=method, lr=1e-3 * (1 + 2 * t))
    return folder


@pytest.fixture(scope="module")
def results(runs):
    return pj.compare(runs, baselines=BASELINES, intervals="bootstrap")


def assert_bootstrap(statistic, tasks, row, name):
    """The ends must leave out about 2.5% each of resamples that are drawn task by task."""
    assert row[name] == pytest.approx(statistic(tasks))
    draw = random.Random(0).choices
    drawn = np.array([statistic([draw(x, k=len(x)) for x in tasks]) for _ in range(1500)])
    for end, share in (row[f"{name}_low"], 0.025), (row[f"{name}_high"], 0.975):
        assert np.mean(drawn < end - 1e-9) - 0.015 < share < np.mean(drawn < end + 1e-9) + 0.015


@pytest.mark.parametrize("name", BY_HAND)
def test_an_aggregate_and_its_stratified_interval(results, name):
    table = results.table("aggregates")
    assert table.method.tolist() == ["objective = clip", "objective = spo"]
    assert_bootstrap(BY_HAND[name], NORMALISED["clip"].tolist(), table.iloc[0], name)
    assert table[name][1] == pytest.approx(BY_HAND[name](NORMALISED["spo"].tolist()))


def test_a_profile_counts_the_seeds_above_each_threshold(results):
    table = results.table("profiles").query("method == 'objective = spo'")
    scores = results.table("scores").query("method == 'objective = spo'").normalised
    np.testing.assert_allclose(scores, NORMALISED["spo"].ravel(), atol=1e-12)
    np.testing.assert_allclose(table.share, [np.mean(scores > x) for x in table.threshold])
    row = table.iloc[37]

    def share(tasks):
        return statistics.fmean(x > row.threshold for x in itertools.chain(*tasks))

    assert_bootstrap(share, NORMALISED["spo"].tolist(), row, "share")


def test_the_probability_of_improvement_counts_pairs_within_each_task(results):
    def pairs(both):
        wins = (itertools.product(*task) for task in zip(both[:3], both[3:], strict=True))
        return statistics.fmean((a > b) + (a == b) / 2 for a, b in itertools.chain(*wins))

    [row] = results.table("improvement").to_dict("records")
    assert (row["method"], row["other"]) == ("objective = clip", "objective = spo")
    assert_bootstrap(pairs, [*NORMALISED["clip"], *NORMALISED["spo"]], row, "probability")


def test_a_task_with_more_seeds_weighs_no_more():
    few, many = np.array([0.1, 0.9]), np.array([0.2, 0.3, 0.5, 0.6, 0.7, 2.0])
    for name, statistic in aggregates.AGGREGATES.items():
        assert statistic([few, many]) == pytest.approx(BY_HAND[name]([[*few] * 3, many]))


def test_seeds_are_drawn_within_their_task():
    steady = [np.zeros(4), np.ones(4)]
    assert stratified.aggregate("mean", steady, "bootstrap") == (0.5, 0.5, 0.5)
    assert np.isnan(stratified.aggregate("mean", [np.zeros(1), np.ones(4)], "student").low)


def test_methods_can_be_named_or_filed_by_folder(runs, results):
    named = {"PPO": runs / "clip", "$KL_": [pj.load(path) for path in (runs / "spo").iterdir()]}
    for compared, methods in [
        (pj.compare(named, baselines=BASELINES, intervals="bootstrap"), ["PPO", "$KL_"]),
        (
            pj.compare(runs, by="folder", baselines=BASELINES, intervals="bootstrap"),
            ["clip", "spo"],
        ),
    ]:
        expected = results.table("aggregates").assign(method=methods)
        pd.testing.assert_frame_equal(compared.table("aggregates"), expected)


def test_what_is_missing_diverged_or_level_is_handled_and_said(tmp_path):
    clips = {"seeds": 2, "sweep": {"clip": [0.1, 0.2]}}
    scored(tmp_path / "a", [10, 20, 30, np.nan], **clips)
    scored(tmp_path / "b", [7, 7, 7, 7], env="Acrobot-v1", **clips)
    scored(tmp_path / "c", [1, 2], env="Pendulum-v1", clip=0.1)
    scored(tmp_path / "d", [99], clip=0.9)
    table = pj.compare(tmp_path).table("scores")
    assert table.normalised.tolist() == [0.5] * 4 + [0, 0.5, 1, 0]
    for words in (
        "a score there: “Pendulum-v1”",
        "aren't in this study: “d” and “c”",
        "on Acrobot-v1 are equal",
        "1 seed diverged",
    ):
        assert words in " ".join(table.attrs["notes"])
    lowest = pj.compare(tmp_path, rank_by="-eval_return").table("scores")
    assert lowest.normalised.tolist()[4:] == [1, 0.5, 0, 0]


def test_an_environments_parameters_make_tasks_and_namesakes_stay_apart(tmp_path):
    sweep = {"env_params.gravity": [5.0, 9.0], "clip": [0.1, 0.2]}
    table = pj.compare(scored(tmp_path / "g", [1, 2, 30, 10], seeds=1, sweep=sweep)).table("tasks")
    assert table.task[0] == "CartPole-v1, env_params.gravity = 5"
    assert (table.method[0], table.normalised.tolist()) == ("clip = 0.1", [0, 1, 1, 0])
    twins = [scored(tmp_path / name, [1], env=f"{name}.py:Env") for name in ("maze", "snake")]
    assert pj.compare(twins).table().environment.tolist() == ["maze.py:Env", "snake.py:Env"]


def test_the_figures_draw_the_tables_numbers(results):
    table, axes = results.table("aggregates"), results.plot("aggregates").axes
    for ax, name in zip(axes, BY_HAND, strict=True):
        ends = [(bar.get_x(), bar.get_x() + bar.get_width()) for bar in ax.patches]
        np.testing.assert_allclose(ends, table[[f"{name}_low", f"{name}_high"]])
        np.testing.assert_allclose([x[0, 0] for x in ax.collections[0].get_segments()], table[name])
    profiles = results.plot("profiles", ax=plt.subplots()[1]).axes[0].lines
    drawn = np.concatenate([line.get_xydata() for line in profiles])
    np.testing.assert_allclose(drawn, results.table("profiles")[["threshold", "share"]])
    [bar] = results.plot("improvement").axes[0].patches
    assert bar.get_x() == pytest.approx(results.table("improvement").probability_low[0])

    figure = results.plot(metric="entropy")
    assert [ax.get_title("left") for ax in figure.axes] == [*BASELINES]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [*table.method]
    drawn = np.concatenate([line.get_ydata() for ax in figure.axes for line in ax.lines])
    curves = results.table("curves", metric="entropy").sort_values(["environment", "group", "step"])
    np.testing.assert_allclose(drawn, curves["mean"])
    assert [x.get_color() for x in figure.axes[2].lines] == [x.get_color() for x in profiles]
    plt.close("all")


def test_the_command_writes_what_python_does(runs, results, tmp_path, capsys):
    file = tmp_path / "baselines.csv"
    file.write_text(
        "task,low,high\n" + "".join(f"{t},{a},{b}\n" for t, (a, b) in BASELINES.items())
    )
    command = ["compare", str(runs), "--baselines", str(file), "--intervals", "bootstrap", "--show"]
    for name, out in ("aggregates", "a.csv"), ("ranking", "r.tex"), ("profiles", "p.png"):
        assert cli.main([*command, name, "--out", str(tmp_path / out)]) == 0
        assert (tmp_path / out).read_bytes() == results.save(
            name, tmp_path / "own" / out
        ).read_bytes()
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "a.csv"), results.table("aggregates"))

    capsys.readouterr()
    assert cli.main([*command, "ranking", "--env", "CartPole-v1", "--by", "objective,lr"]) == 0
    first = capsys.readouterr().out.splitlines()[1].split()
    assert first[:5] == [
        "CartPole-v1",
        "1",
        "clip",
        "0.003",
        f"{20 + 480 * NORMALISED['clip'][1].mean():.1f}",
    ]


def test_a_long_table_is_printed_whole_and_its_reader_may_stop_early(runs, results, capsys):
    assert cli.main(["compare", str(runs), "--show", "profiles"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1 + len(results.table("profiles")) > 200
    with mock.patch("sys.stdout", **{"write.side_effect": BrokenPipeError}):
        assert cli.main(["compare", str(runs)]) == 0


def test_a_users_text_stays_text_in_a_spreadsheet_and_in_latex(tmp_path):
    names = ["=1+1", '-a,"b"', "[x]_1 & 5% {\\y} $#~^<>-- λ"]
    folder = scored(tmp_path / "run", [-2, -2, -2])
    results = pj.compare(dict.fromkeys(names, folder))
    with results.save("ranking", tmp_path / "r.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["folder"], row["mean"], row["rank"]) for row in csv.DictReader(file)]
    assert rows == [(name, "-2.0", "1") for name in ("'=1+1", '\'-a,"b"', names[2])]
    assert (
        r"{[}x]\_1 \& 5\% \{\textbackslash{}y\} \$\#\textasciitilde{}"
        r"\textasciicircum{}\textless{}\textgreater{}{-}- $\lambda$"
        r" & $-$2.000 {[}$-$2.000, $-$2.000] & 3 \\"
    ) in results.save("ranking", tmp_path / "r.tex").read_text()
    assert "&lt;&gt;" in results._repr_html_()


def test_the_aggregates_in_latex_are_ready_for_a_paper(tmp_path):
    names, envs = ("ppo", "/x/reppo.py", "pqn"), TASKS[:2]
    run = algorithms(tmp_path / "three", names, (100, 103, 0), envs=envs)
    scored(tmp_path / "unrelated", [1, 2], gamma=0.5)

    def latex(runs=tmp_path, **how):
        return pj.compare(runs, **how).save("aggregates", tmp_path / "a.tex").read_text()

    text = latex()
    caption = re.search(r"\\caption\{(.*)\}", text)[1]
    assert caption.count(". ") == 1 and len(caption) < 200 and "unrelated" not in text
    assert {*re.findall(r"^(\w+) & \\begin", text, re.MULTILINE)} == {"PPO", "reppo", "PQN"}
    assert {len(x) for x in re.findall(r"\d\.(\d+)", text)} == {3}
    assert r"\textbf" not in text  # the leader is within the noise
    text = latex(names={"reppo.py": "Ours (n ≥ 2, é, 字)"})
    assert r"Ours (n $\geq$ 2, é, {\ifdefined\Umathchar 字\else U+5B57\fi})" in text
    assert latex(algorithms(tmp_path / "two", means=(0, 900), envs=envs)).count(r"\textbf") == 1
    with pytest.raises(pj.UsageError, match=r"Did you mean 'reppo\.py'"):
        latex(names={"repo.py": "Ours"})

    command = ["compare", str(run), "--show=aggregates", f"--out={tmp_path / 'b.tex'}"]
    assert cli.main([*command, "--name", "algorithm = pqn=Q", "--name", "reppo.py=R"]) == 0
    assert {"\nQ & ", "\nR & "} <= {*re.findall(r"\n\w & ", (tmp_path / "b.tex").read_text())}


def test_latex_wraps_long_names_and_goes_on_in_another_float(tmp_path):
    name = "a_method_whose_name_goes_on, and on, far beyond the edge of any page {}"
    scores = [(name.format(i), "Maze", seed, i + seed) for i in range(40) for seed in (0, 1)]
    results = pj.compare(pd.DataFrame(scores, columns=["method", "task", "seed", "score"]))
    floats = results.save("ranking", tmp_path / "r.tex").read_text().split(r"\end{table")[:-1]
    rows = [each.count(r"\parbox") for each in floats]
    assert sum(rows) == 40 and max(rows) <= 19  # of two lines each
    assert [r"\caption" in each for each in floats] == [True] + [False] * (len(floats) - 1)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfTask,Low,High\r\nA,-1.5,2\r\n,,\r\n",
        b"high; task; low; note\n\n2; A ;-1.5; mine",
        "task\tlow\thigh\rA\t−1.5\t2e0\r".encode(),
    ],
)
def test_baselines_read_alike_however_they_were_saved(tmp_path, content):
    (tmp_path / "b.csv").write_bytes(content)
    assert read_baselines(tmp_path / "b.csv") == {"A": (-1.5, 2)}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"A,1,2\n", "first line"),
        (b"task;low;high\nA;2,0;2\n", "Line 2 .* two different numbers"),
        (b"task;low;high\nA;0;1.200\n", "thousands or decimals"),
        (b"task,low,high\nA,0,1,200\n", "too many cells"),
        (b"task,low,high\nA,1,2\nA,1,3\n", "second time"),
        (b"task,low,high\nA,1,inf\n", "'inf' as its high"),
        ("task,low,high\n".encode("utf-16"), "isn't UTF-8"),
    ],
)
def test_doubtful_baselines_are_refused_with_the_cause(tmp_path, content, words):
    (tmp_path / "b.csv").write_bytes(content)
    with pytest.raises(pj.UsageError, match=words):
        read_baselines(tmp_path / "b.csv")


def test_mistakes_get_a_message_that_says_what_to_do(runs, results, tmp_path):
    one = runs / "clip/CartPole-v1"
    for mistake, words in [
        (lambda: pj.compare([]), "no runs to compare"),
        (lambda: pj.compare(tmp_path), "There is no run at"),
        (lambda: pj.compare(one, by="objectve"), "Did you mean 'objective'"),
        (lambda: pj.compare(one, intervals="bootstrp"), "Did you mean 'bootstrap'"),
        (lambda: pj.compare(one, env="cartpole"), "Did you mean 'CartPole-v1'"),
        (lambda: pj.compare(one, rank_by="-entrop"), "Did you mean 'entropy'"),
        (lambda: pj.compare(one).table("profiles"), "scores on two tasks"),
        (lambda: pj.compare(runs / "spo").plot("improvement"), "takes two methods"),
        (lambda: pj.compare(runs, baselines={"A": (0, 1)}).table("tasks"), "lack Acrobot-v1"),
        (lambda: results.table("profile"), "Did you mean 'profiles'"),
        (lambda: results.table("schedule"), "pbt_every"),
        (lambda: results.plot(metric="eval_return"), "train with eval_every"),
        (lambda: results.save("ranking", tmp_path / "r.pdf"), "ranking is a table"),
        (lambda: results.save("ranking", tmp_path / "r.xlsx"), "must end in .csv"),
    ]:
        with pytest.raises(pj.UsageError, match=words):
            mistake()

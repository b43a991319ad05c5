"""The report of a folder that mixes many studies and outside scores, in a real browser."""

import folders
import numpy as np
import pandas as pd
import pytest
from pages import lines, ranking, report_of, save, saved_table, texts_in, verdicts, zoom

import purejaxppo as pj
from purejaxppo.runs.directory import RunDirectory

pytest_plugins = ["pages"]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = folders.mixed(tmp_path_factory.mktemp("mixed") / "runs")
    folders.outside_scores().to_csv(folder / "outside.csv")
    return folder


@pytest.fixture(scope="module")
def report(mixed):
    own = {"pqn": {"charts": {"q": {"title": "Mean Q"}}}}
    own |= RunDirectory(mixed / "study").diagnostics
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunDirectory, "diagnostics", own)
        return report_of(mixed, mixed / "outside.csv")


def test_each_study_has_its_own_ranking_and_charts(visit, mixed, report):
    page, sweep = visit(report), pj.load(mixed / "sweep").summary
    assert page.locator("#ranking h3").all_inner_texts() == [
        f"CartPole-v1 after {x}"
        for x in ("12,288 steps", "6,144 steps (unfinished)", "24,576 steps")
    ]
    assert ranking(page)[0][:2] == ["–", "population"]
    assert verdicts(page)[0].endswith("has the best score, but one seed has no rank.")
    assert "outside scores: “Cartpole-v0”" in page.inner_text("#notice")
    assert lines(page)["SB3 (outside)"][3] == 183

    for name in "lr", "clip":
        dots, _, means = page.eval_on_selector(f"[data-key^='{name} in'] .chart", "(c) => c.data")
        np.testing.assert_allclose(means["y"], sweep.groupby(name).eval_return.mean())
        assert len(dots["y"]) == 6
    [heat] = page.eval_on_selector_all("#heat .chart", "(x) => x.map((c) => c.data[0].z)")
    np.testing.assert_allclose(heat, sweep.pivot_table("eval_return", "clip", "lr"))

    # Each algorithm has its own charts.
    assert [*lines(page, "[data-key=q] .chart")] == ["algorithms, algorithm = pqn"]
    assert page.text_content("[data-key=q] .gtitle") == "Mean Q"
    assert "algorithms, algorithm = pqn" in page.inner_text("figure[data-key=q] .legend")
    entropy = page.inner_text("figure[data-key=entropy]")
    assert "This isn't logged for “algorithms, algorithm = pqn”" in entropy

    page.select_option("[name=by]", "objective")
    page.locator("#ranking summary").first.click()
    assert "“sweep”, because of a difference in lr and clip" in page.inner_text("#ranking details")
    page.select_option("[name=by]", "pbt_every")
    assert "that differ in pbt_every also differ in lr" in page.inner_text("#ranking-note")

    page.click("#across")
    alone = pj.compare(mixed / "study").table("improvement")
    pd.testing.assert_frame_equal(saved_table(page, "#improvement .chart")[:1], alone)


@pytest.mark.parametrize("kept", [["study"], ["algorithms", "study"], ["stopped", "sweep"]])
def test_the_ticked_runs_give_what_python_gives_of_those_alone(
    visit, mixed, report, kept, tmp_path
):
    page = visit(report)
    page.click("#picker summary")
    page.click("#no-runs")
    for name in kept:
        page.check(f"[data-run={name}]")
    expected = pj.compare([mixed / name for name in kept], env="CartPole-v1").table()
    columns = ["rank", "mean", "mean_low", "mean_high", "seeds", "beats_first"]
    expected = expected[expected.steps == folders.STEPS]
    saved = saved_table(page, "#ranking table")
    np.testing.assert_allclose(saved[columns], expected[columns].astype(float))
    verdict = verdicts(page)[0].replace("study, ", "").removeprefix("After")
    assert verdict in expected.attrs["caption"].replace("study, ", "")
    latex = save(page, "#ranking table", "LaTeX")[1].decode().partition(r"\toprule")[2]
    assert latex.count(" & ") == 2 * (1 + len(expected))
    assert {*saved_table(page, "#runs").run} == {*kept}


def test_the_list_of_runs_works_across_tasks(visit, tmp_path):
    sweep = {"objective": ["clip", "dpo"]}
    for i, env in enumerate(folders.TASKS):
        scores = folders.noisy([50, 90], 3, i)
        folders.scored(tmp_path / "runs" / env, scores, seeds=3, env=env, sweep=sweep)
    trial = folders.noisy([9, 1] * 3, 3, spread=1)
    folders.scored(tmp_path / "runs/debug", trial, 2, seeds=3, sweep={"env": folders.TASKS} | sweep)
    folders.outside_scores().query("method == 'SB3'").to_csv(file := tmp_path / "sb3.csv")
    page = visit(report_of(tmp_path / "runs", file) + "#across=true")
    offered = page.locator("[name=study] option").all_inner_texts()
    assert [x.rpartition("after ")[2] for x in offered] == ["12,288 steps", "2,048 steps"]
    assert "SB3 (outside)" in verdicts(page)[0]

    page.click("#picker summary")
    page.uncheck("[data-run='SB3 (outside)']")
    assert saved_table(page, "#methods").method.tolist() == ["objective = dpo", "objective = clip"]
    assert "SB3" not in page.inner_text("#tasks") + save(page, "#methods", "LaTeX")[1].decode()
    page.check("[data-run='SB3 (outside)']")
    page.uncheck("[data-run=debug]")
    page.uncheck("[data-run=Pendulum-v1]")
    kept = [tmp_path / "runs" / env for env in folders.TASKS[:2]]
    expected = pj.compare([*kept, file]).table("aggregates")
    pd.testing.assert_frame_equal(saved_table(page, "#methods"), expected)
    assert expected.attrs["caption"].endswith(*verdicts(page))


def test_a_saved_chart_has_what_is_drawn_and_its_whole_legend(visit, report):
    page = visit(report)
    page.click("#learning .legend button:has-text('stopped')")
    zoom(page, 0.1, 0.3)
    drawn, table = lines(page), saved_table(page, "#curves")
    assert {*table.group} == {*drawn}
    assert 2000 < table.step.min() < table.step.max() < 8000
    texts = texts_in(save(page, "#curves", "SVG")[1])
    assert {*drawn} < {*texts} and "stopped" not in {*texts, *drawn}
    assert "A: sweep, lr = 0.001, clip = 0.3" in texts_in(save(page, "#odds .chart", "SVG")[1])


def test_the_ancestry_leads_from_the_best_member_back_through_its_copies(visit, mixed, report):
    run = pj.load(mixed / "population")
    member, holders = run.summary.eval_return.idxmax(), []
    parents = run.metrics.pivot(index="step", columns="member", values="pbt_parent")
    for _, row in parents[::-1].iterrows():
        holders.insert(0, member)
        member = row[member]
    *_, bold = visit(report).eval_on_selector("#ancestry", "(c) => c.data")
    assert bold["meta"] == f"Ancestors of member {holders[-1]}"
    x, y = (np.array(bold[axis], float) for axis in "xy")
    # Each round of two iterations ends in the row of the member that then held the state.
    np.testing.assert_array_equal(x[2::4], parents.index[1::2])
    assert y[2::4].tolist() == holders[1::2] and len({*holders}) > 1


@pytest.mark.parametrize("view", ["", "#across=true"])
def test_a_narrow_screen_cuts_off_no_label_and_no_score(visit, report, view):
    page = visit(report + view)
    page.set_viewport_size({"width": 400, "height": 700})
    page.evaluate("draw()")
    cut = """(nodes) => nodes.filter((node) => {
        const own = node.getBoundingClientRect();
        const frame = node.closest('.chart, figure').getBoundingClientRect();
        return own.width && (own.left < frame.left - 1 || own.right > frame.right + 1);
    }).map((node) => node.textContent)"""
    parts = ".chart text, .legend > *, #ranking td, #methods td"
    assert page.eval_on_selector_all(parts, cut) == []
    assert page.locator(".chart:visible text").count() > 50
    assert page.evaluate("document.documentElement.scrollWidth") == 400

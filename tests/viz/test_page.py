"""The report, in a real browser."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, AsAgents, Noise, small, tiny
from pages import (
    ODD,
    colours,
    count_traces,
    lines,
    ranking,
    report_of,
    save,
    saved_table,
    span,
    texts_in,
    verdicts,
    wait_for,
    zoom,
)

import purejaxppo as pj
from experiments.benchmarks.browser import wait_until_drawn
from experiments.benchmarks.invented_run import invent_run
from purejaxppo import cli
from purejaxppo.experiment.plan import plan
from purejaxppo.runner import launch

pytest_plugins = ["pages"]


def add_own_metrics(metrics, outcomes, manifest):
    metrics["info/goal/reached"] = metrics["episode_return"] / 1000
    metrics["info/goal/reached"][:, :2] = np.nan
    metrics["rnd/entropy"] = 3 * metrics["entropy"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "sweep"
    grid = {"lr": [1e-4, 1e-3], "clip": [0.1, 0.2, 0.3]}
    return pj.load(invent_run(folder, 30, add_own_metrics, seeds=5, sweep=grid))


def test_a_sweep_draws_offline_and_shows_the_tables_own_numbers(visit, sweep):
    page = visit(report_of(sweep.path))
    curves = sweep.metrics.groupby(["lr", "clip", "step"]).episode_return.mean()
    assert len(lines(page)) == 6
    np.testing.assert_allclose(lines(page)["lr = 0.001, clip = 0.2"], curves[1e-3, 0.2], 1e-5)

    best = sweep.summary.groupby(["lr", "clip"]).eval_return.mean()
    assert ranking(page)[0][:3] == ["1", "lr = 0.001, clip = 0.3", f"{best.max():.1f}"]
    heat = page.evaluate("document.querySelector('#heat .chart').data[0].z")
    np.testing.assert_allclose(heat, best.unstack().T)
    assert page.locator("#sensitivity .main-svg .scatterlayer").count() == 2
    assert page.locator("#odds .heatmap-label").count() >= 30
    titles = page.locator("#diagnostics .gtitle").all_text_contents()
    assert {"KL coefficient", "Clip fraction", "Entropy", "Explained variance"} < set(titles)

    # The environment's and the extensions' metrics are offered, and not taken for policies.
    page.select_option("[name=metric]", "info/goal/reached")
    reached = lines(page)["lr = 0.001, clip = 0.2"]
    np.testing.assert_allclose(reached[2:], curves[1e-3, 0.2][2:] / 1000, 1e-5)
    assert count_traces(page) == 12
    page.select_option("[name=metric]", "rnd/entropy")
    entropy = lines(page, "[data-key=entropy] .chart")
    assert entropy.keys() == lines(page).keys()
    np.testing.assert_allclose([*lines(page).values()], 3 * np.array([*entropy.values()]), 1e-5)

    page.select_option("[name=metric]", "eval_return")
    assert not page.is_visible("#curves")
    assert "no evaluation during the training" in page.inner_text("#no-curves")
    assert "--eval-every" in page.inner_text("#no-curves")


def test_grouping_and_toggling(visit, sweep):
    page = visit(report_of(sweep.path))
    page.select_option("[name=by]", "clip")
    assert list(lines(page)) == ["clip = 0.3", "clip = 0.2", "clip = 0.1"]
    page.locator("#ranking input").nth(0).uncheck()
    assert list(lines(page)) == ["clip = 0.2", "clip = 0.1"]
    assert count_traces(page) == 4
    page.check("[name=seeds]")
    assert count_traces(page) == 6
    page.uncheck("[name=intervals]")
    assert count_traces(page) == 4

    page.select_option("[name=statistic]", "iqm")
    by_seed = sweep.metrics.query("clip == 0.1").pivot_table("episode_return", "seed", "step")
    rough = lines(page)["clip = 0.1"]
    np.testing.assert_allclose(rough, np.sort(by_seed, axis=0)[1:4].mean(0), 1e-4)
    page.locator("[name=smoothing]").fill("3")
    assert lines(page)["clip = 0.1"][5] == pytest.approx(np.mean(rough[4:7]))
    page.select_option("[name=x]", "seconds")
    assert page.evaluate("document.querySelector('#curves').data[0].x.at(-2)") == 3


def test_the_view_is_in_the_address_and_a_zoom_outlasts_a_change_of_axis(visit, sweep):
    def seen():
        choices = page.eval_on_selector_all(
            "select, input", "(x) => x.map((n) => [n.value, n.checked])"
        )
        return lines(page), span(page), colours(page), choices

    page = visit(report_of(sweep.path) + '#smoothing=x&zoom={"a":3}&statistic=odd&env=gone')
    page.click("#show-none")
    assert "No method is drawn" in page.inner_text("#no-curves")
    for row in 4, 1, 2:
        page.locator("#ranking input").nth(row).check()
    page.locator("#learning .legend button").first.click()
    wait_for(page, "location.hash.includes('muted')")
    page.select_option("[name=statistic]", "iqm")
    page.locator("[name=smoothing]").fill("2")
    zoom(page, 0.5, 0.95)
    half = span(page)
    assert 14_000 < half[0] < 17_000

    page.select_option("[name=x]", "seconds")
    np.testing.assert_allclose(span(page), np.divide(half, 10_240), 1e-5)
    page.select_option("[name=x]", "steps")
    np.testing.assert_allclose(span(page), half, 1e-6)
    before = seen()
    assert len(before[0]) == 2
    page.reload()
    wait_until_drawn(page)
    assert seen() == before

    page.locator("#curves .nsewdrag").dblclick()
    wait_for(page, "!location.hash.includes('zoom')")
    assert span(page)[0] == 0
    page.evaluate("location.hash = 'by=lr'")
    wait_for(page, "document.querySelector('[name=by]').value === 'lr'")
    assert list(lines(page)) == ["lr = 0.001", "lr = 0.0001"]


def test_every_table_and_chart_saves_its_numbers_and_its_picture(visit, sweep, tmp_path):
    name = '=1+1, "é" <b>'
    shutil.copytree(sweep.path, tmp_path / name)
    invent_run(tmp_path / "b", 30, seeds=2, lr=3e-3)
    page, results = visit(report_of(tmp_path)), pj.compare(tmp_path)
    expected = results.save("ranking", tmp_path / "r.tex").read_bytes()
    assert save(page, "#ranking table", "LaTeX") == ("CartPole-v1_ranking-mean.tex", expected)
    for selector, table in ("#ranking table", "ranking"), ("#runs", "runs"):
        expected = pd.read_csv(results.save(table, tmp_path / "t.csv"))
        pd.testing.assert_frame_equal(saved_table(page, selector), expected, check_dtype=False)

    for selector, table in ("#curves", "curves"), ("#odds .chart", "beats"):
        saved, expected = saved_table(page, selector), results.table(table)
        assert f"'{name}, lr = 0.001, clip = 0.3" in {*saved.group}
        np.testing.assert_allclose(saved[[*expected]].iloc[:, 3:], expected.iloc[:, 3:], 1e-5)
    heat = saved_table(page, "#heat .chart").set_index(["lr", "clip"])
    means = sweep.summary.groupby(["lr", "clip"]).eval_return.mean()
    np.testing.assert_allclose(heat["mean"][means.index], means, 1e-6)
    by_clip = saved_table(page, "[data-key^=clip\\ in] .chart")
    assert by_clip.set_index("clip")["mean"][0.1] == pytest.approx(means[:, 0.1].mean())

    entropy = "Entropy in CartPole-v1: the mean over seeds."
    for selector, file, words in [
        ("[data-key=entropy] .chart", "entropy-mean-against-steps", entropy),
        ("#ranking table", "ranking-mean", "Mean score on CartPole-v1 after 30,720 steps"),
    ]:
        saved_as, picture = save(page, selector, "SVG")
        texts = texts_in(picture)
        assert saved_as == f"CartPole-v1_{file}.svg"
        assert any(text.startswith(words) for text in texts)
        assert any(text.startswith(name) for text in texts)
    drawn = page.locator(".chart:visible, table:visible").count()
    assert page.locator("[data-save=CSV]:visible").count() == drawn > 10


def test_environments_come_one_at_a_time_and_then_as_tasks(visit, tmp_path):
    def negate(metrics, outcomes, manifest):
        outcomes["eval_return"] = outcomes["eval_return"] - 1000

    clips = {"clip": [0.1, 0.3]}
    invent_run(tmp_path / "both", 12, seeds=3, sweep={"env": ["CartPole-v1", "Acrobot-v1"]} | clips)
    pendulum = pj.load(
        invent_run(tmp_path / "p", 12, negate, env="Pendulum-v1", seeds=3, sweep=clips)
    )
    page = visit(report_of(tmp_path))
    tabs = ["Acrobot-v1", "CartPole-v1", "Pendulum-v1", "Across tasks"]
    assert page.locator("nav button").all_inner_texts() == tabs

    both = pj.load(tmp_path / "both").summary
    for env, summary in ("CartPole-v1", both[:6]), ("Pendulum-v1", pendulum.summary):
        page.click(f"[data-env={env}]")
        [scores] = page.eval_on_selector_all(
            "#sensitivity .chart", "(x) => x.map((c) => c.data[2].y)"
        )
        np.testing.assert_allclose(scores, summary.groupby("clip").eval_return.mean())

    page.click("#across")
    results = pj.compare(tmp_path, study="3 tasks")
    page.select_option("[name=study]", "“both” and “p” by clip, on 3 tasks after 12,288 steps")
    aggregates = results.table("aggregates")
    assert save(page, "#methods", "CSV")[0].startswith("aggregates-both-and-p-by-clip-on-3-tasks")
    assert results.table("aggregates").attrs["caption"].endswith(*verdicts(page))
    pd.testing.assert_frame_equal(saved_table(page, "#methods"), aggregates)
    dot = page.eval_on_selector("[data-key=iqm] .chart", "(c) => c.data[1]")
    assert dot["x"][0] + dot["error_x"]["array"][0] == pytest.approx(aggregates.iqm_high[1])
    shares = results.table("profiles").query("method == 'clip = 0.1'").share
    np.testing.assert_allclose(lines(page, "#profiles")["clip = 0.1"], shares)
    assert page.eval_on_selector("#improvement .chart", "(c) => c.data[0].x") == [1]
    assert page.locator("#seeds .scatterlayer .point").count() == 18


def test_ties_are_called_ties_advice_is_given_and_divergence_hides_nothing(visit, tmp_path):
    def edit(metrics, outcomes, manifest):
        outcomes["eval_return"] = np.float32([100, 120, 500, 500, 500, 500, np.nan, np.nan])
        outcomes["diverged"][6:], metrics["approx_kl"][6:, 2:] = True, 6e30
        metrics["episode_return"][:2] = [0] + [400] * 14 + [10] * 5
        metrics["explained_variance"][2:4], metrics["episode_return"][6:] = -3, np.nan
        metrics["episode_length"][:], metrics["clip_fraction"][:4] = 200, 0.1
        metrics["mine/loss"] = np.where(np.arange(8)[:, None] < 4, metrics["entropy"], np.nan)
        metrics["entropy"][:2, 5:] = 1e20  # without being marked as diverged

    sweep = {"lr": [1e-4, 1e-3, 3e-3, 9]}
    run = pj.load(invent_run(tmp_path / "run", 20, edit, seeds=2, eval_every=5, sweep=sweep))
    page = visit(report_of(run.path))
    assert [row[0] for row in ranking(page)] == ["1", "1", "3", "–"]
    assert verdicts(page)[0].endswith("“lr = 0.001” and “lr = 0.003” tie at 500.0.")
    advice = page.inner_text("#findings li:last-child")
    assert advice.endswith(
        "(lr = 0.0001). Try to lower lr. The run has kept its best policy, which --best chooses."
    )
    for metric, most, name in (
        ("approx_kl", 0.02, "lr = 9, diverged"),
        ("entropy", 1, "lr = 0.0001"),
    ):
        assert 0 < span(page, "y", f"[data-key={metric}] .chart")[1] < most
        assert name in page.inner_text(f"[data-key={metric}] .note")
    for metric, note in [
        ("explained_variance", "Partly off the chart: “lr = 0.001”."),
        ("episode_length", "All curves are equal."),
        ("clip_fraction", "Hidden behind an equal curve: “lr = 0.001”."),
    ]:
        assert note in page.inner_text(f"[data-key={metric}] .note")
    ax = run.plot("approx_kl", seeds=True).axes[0]
    assert 0 < ax.get_ylim()[1] < 0.02
    assert ax.get_title("right").endswith("2 diverged, off the chart")

    # A diverged choice has no score to be drawn at, and mustn't crowd the other values.
    points = page.locator("#sensitivity .point").all()
    *sound, cross = sorted((point.bounding_box() for point in points), key=lambda box: box["x"])
    assert cross["y"] > max(box["y"] for box in sound)
    assert sound[-1]["x"] - sound[0]["x"] > 0.6 * (cross["x"] - sound[0]["x"])
    assert "no curve of “lr = 9”, which diverged" in page.inner_text("#no-curves")
    page.select_option("[name=metric]", "mine/loss")
    assert "isn't logged for “lr = 0.003”" in page.inner_text("#no-curves")


def test_rank_by_orders_the_page_as_it_does_the_runs_members_and_is_named(visit, tmp_path, capsys):
    def edit(metrics, outcomes, manifest):
        outcomes["eval_info/cost"] = np.float32([5, 7, 1, 3, 9, 9])
        for name in "info/cost", "info/cost/sum", "eval_info/cost", "schedule/clip", "multiplier":
            metrics[name] = 1 / metrics["episode_return"]

    sweep = {"clip": [0.1, 0.2, 0.3]}
    run = pj.load(invent_run(tmp_path, 12, edit, seeds=2, sweep=sweep, rank_by="-info/cost"))
    assert "Member 2 is the best" in repr(run)
    page = visit(report_of(run.path))
    rows = [["clip = 0.2", "2.000"], ["clip = 0.1", "6.000"], ["clip = 0.3", "9.000"]]
    assert [row[1:3] for row in ranking(page)] == rows
    assert page.locator("#ranking th:visible").nth(2).inner_text() == "Mean eval_info/cost"
    assert "the lowest is best" in page.inner_text("#ranking .note")
    assert page.locator("#sensitivity .ytitle").text_content() == "eval_info/cost"
    offered = page.locator("[name=metric] option").all_text_contents()
    assert {"info/cost/sum", "eval_info/cost", "schedule/clip", "multiplier"} < {*offered}
    assert cli.main(["compare", str(run.path), "--rank-by", "-return"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == ["CartPole-v1", "1", "0.1"]


def test_policies_with_one_reward_are_said_to_be_equal_and_their_sum_is_the_score(visit, tmp_path):
    def edit(metrics, outcomes, manifest):
        metrics["episode_return"][:], outcomes["eval_return"] = -20, np.float32([-60, -60])
        for name in {*metrics} - {"seconds"}:
            metrics[f"pair/{name}"] = metrics[f"solo/{name}"] = metrics.pop(name)
        metrics["solo/info/hits"] = metrics["solo/entropy"]
        manifest["agents"] = {"pair": [2, 2], "solo": [1, 1]}

    run = pj.load(invent_run(tmp_path / "team", 12, edit, seeds=2))
    page = visit(report_of(run.path))
    assert {name: y[-1] for name, y in lines(page).items()} == {
        "sum over agents": -60,
        "pair = solo": -20,
    }
    assert "drawn as one: “pair”, “solo”" in page.inner_text("#curves-note")
    assert ranking(page)[0][2] == "−60.00"
    assert "summed over agents" in page.inner_text("#ranking .note")
    page.select_option("[name=policy]", "solo")
    assert list(lines(page)) == ["solo"]
    page.select_option("[name=metric]", "info/hits")
    np.testing.assert_allclose(
        lines(page)["solo"], run.metrics.groupby("step")["solo/entropy"].mean(), 1e-5
    )
    legend = run.plot().axes[0].get_legend().get_texts()
    assert sorted(text.get_text() for text in legend)[1] == "sum over agents"
    assert len(legend) == 2


def test_each_of_four_policies_can_be_told_apart_in_every_chart(visit, tmp_path):
    def edit(metrics, outcomes, manifest):
        for name in {*metrics} - {"seconds"}:
            values = metrics.pop(name)
            metrics |= {f"{policy}/{name}": values * i for i, policy in enumerate("abcd", 2)}
        manifest["agents"] = {policy: [1] * 4 for policy in "abcd"}

    run = pj.load(invent_run(tmp_path / "team", 12, edit, seeds=2, sweep={"clip": [0.1, 0.3]}))
    page = visit(report_of(run.path))
    for chart, count in ("#curves", 10), ("[data-key=entropy] .chart", 8):
        styles = page.eval_on_selector_all(
            f"{chart} + .legend path", "(x) => x.map((n) => n.outerHTML)"
        )
        assert len({*styles}) == len(lines(page, chart)) == count
    drawn = run.plot().axes[0].lines
    assert len({(x.get_color(), str(x._unscaled_dash_pattern)) for x in drawn}) == len(drawn) == 10


def test_a_swipe_over_a_chart_scrolls_the_page(browser, sweep):
    size = {"width": 400, "height": 700}
    with browser.new_context(viewport=size, has_touch=True, is_mobile=True) as context:
        page = context.new_page()
        page.goto(report_of(sweep.path))
        wait_until_drawn(page)
        area = page.locator("#curves .nsewdrag")
        area.scroll_into_view_if_needed()
        box, before, top = area.bounding_box(), span(page, "y"), page.evaluate("scrollY")
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] - 10
        session = context.new_cdp_session(page)
        for kind, rise in [("touchStart", 0), *(("touchMove", 20 * i) for i in range(1, 9))]:
            point = {"x": x, "y": y - rise}
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function(f"() => scrollY > {top + 50}")
        assert span(page, "y") == before and "zoom" not in page.url


def test_empty_diverged_and_multi_agent_runs_share_a_page_and_names_stay_text(visit, tmp_path):
    with launch.starting(plan("CartPole-v1", {}), tmp_path / "empty", ""):
        pass
    page = visit(report_of(tmp_path / "empty", replay=True))
    assert "Nothing has been logged yet for “empty”" in page.inner_text("#no-curves")
    assert "no checkpoint" in page.inner_text("#replay")

    ppo = pj.PPO(AsAgents(**{ODD: Noise(), "b": Noise()}), small(4))
    with pytest.warns(RuntimeWarning):
        run = pj.run(ppo, sweep={"lr": [1e-3, 1e38]}, out=tmp_path / "<i>team")
    page = visit(report_of(run.path, tmp_path / "empty"))
    assert f"lr = 0.001, {ODD}" in page.locator(".legend button").all_text_contents()
    assert "Training diverged in member 1 (lr = 1e+38)" in page.inner_text("#findings")
    assert "too few seeds for an interval" in page.inner_text("#curves-note")
    assert page.inner_text("#runs td") == "<i>team"
    assert not page.locator("body i").count()
    assert "&lt;i&gt;team" in run._repr_html_()
    ax = run.plot().axes[0]
    assert ax.get_legend().get_texts()[0].get_text() == f"lr = 0.001, {ODD}"
    assert ax.get_title("right") == "One seed; 1 diverged"
    assert json.loads((run.path / "run.json").read_text())["agents"] == {ODD: [1, 1], "b": [1, 1]}


def test_a_population_shows_ancestry_and_schedules_and_no_interval(visit, tmp_path):
    run = pj.load(shutil.copytree(ROOT / "tests/stored/format-1/run", tmp_path / "run"))
    page = visit(report_of(run.path, replay=True))
    assert not page.locator("#curves .js-fill").count()
    drawn = saved_table(page, "#ancestry").query("pbt_parent != member")
    copies = run.metrics.query("pbt_parent != member").sort_values("step")
    assert drawn.member.tolist() == copies.member.tolist() != []
    assert page.locator("#population .gtitle").all_text_contents() == ["lr"]
    schedule = page.eval_on_selector("#population .grid .chart", "(c) => c.data[1].y")
    best = run.metrics.query("member == 1")  # which never copied another
    np.testing.assert_allclose(schedule, best.current_lr, 1e-6)
    assert schedule[-1] == pytest.approx(best.pbt_lr.iloc[-1] / 2)
    np.testing.assert_allclose(pj.compare(run).table("schedule").lr, best.current_lr)
    once_decoded = "(img) => img.decode().then(() => img.naturalWidth)"
    assert page.eval_on_selector("#replay img", once_decoded) == 480

    def level(metrics, outcomes, manifest):
        outcomes["eval_return"] = np.float32([1, 5, 5])
        metrics["pbt_parent"] = np.arange(3).repeat(4).reshape(3, 4)
        metrics["pbt_clip"] = metrics["entropy"]

    tied = invent_run(tmp_path / "tied", 4, level, sweep={"clip": [0.1, 0.2, 0.3]}, pbt_every=2)
    note = visit(report_of(tied)).inner_text("#population > .note")
    assert "member 1, which scores 5.000. It is the best of 3 members, tied with 1 other." in note


@pytest.mark.filterwarnings("ignore:.*has changed since")
def test_a_report_runs_a_runs_own_code_only_when_asked(tmp_path, capsys):
    source, marker = tmp_path / "mine.py", tmp_path / "imported"
    source.write_text((ROOT / "envs/corridor.py").read_text() + f"\nopen({str(marker)!r}, 'w')\n")
    run = pj.run(f"{source}:Corridor", **tiny(2, seeds=1), out=tmp_path / "run")
    gif = run.video(tmp_path / "member-0.gif").path
    marker.unlink()
    source.unlink()  # so the run's own copy, which has never run, is all there is

    def report(*flags):
        assert cli.main(["report", str(tmp_path), *flags]) == 0
        assert capsys.readouterr().out.strip() == str(run.path / "report.html")
        return (run.path / "report.html").read_text()

    assert "add --run-code" in report()
    (run.path / "videos").mkdir()
    shutil.copy(gif, run.path / "videos")
    assert "Saved as member-0.gif" in report()
    assert not marker.exists()
    assert "Member 0 (seed 0) after 64 steps" in report("--run-code")
    assert marker.exists()


def test_the_figure_draws_the_same_means(sweep):
    ax = sweep.plot(by="lr", points=30).axes[0]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "lr = 0.0001",
        "lr = 0.001",
    ]
    expected = sweep.metrics.groupby(["lr", "step"]).episode_return.mean()[1e-3]
    np.testing.assert_allclose(ax.lines[1].get_xydata(), expected.reset_index(), 1e-5)
    own = sweep.plot("info/goal/reached", by="lr", points=30).axes[0]
    np.testing.assert_allclose(own.lines[1].get_ydata()[2:], expected[2:] / 1000, 1e-5)
    assert len(sweep.plot("entropy", seeds=True).axes[0].lines) == 6 * (5 + 1)
    for mistake in {"metric": "entrop"}, {"by": "clp"}, {"statistic": "IQM"}, {"x": "steps"}:
        with pytest.raises(pj.UsageError, match="Did you mean"):
            sweep.plot(**mistake)

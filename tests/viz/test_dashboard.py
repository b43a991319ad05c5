"""The dashboard, in a real browser, while its runs come, grow and go."""

import http.client
import json
import os
import shutil

import pytest
from folders import outside_scores, scored
from helpers import ROOT, stop_at, tiny
from pages import colours, lines, ranking, report_of, serving, span, wait_for_text, zoom

import purejaxppo as pj
from experiments.benchmarks.invented_run import invent_run
from purejaxppo.experiment.plan import plan
from purejaxppo.runner import launch
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.viz.page.previews import Previews

pytest_plugins = ["pages"]
CORRIDOR = f"{ROOT}/envs/corridor.py:Corridor"


def set_scores(folder, scores):
    directory = RunDirectory(folder)
    for outcome, score in zip(directory.summary["members"], scores, strict=True):
        outcome["eval_return"] = score
    directory.save_summary()


def test_a_live_curve_grows_and_the_replay_is_the_present_winners(visit, tmp_path, single_steps):
    settings = tiny(40, seeds=2, sweep={"lr": [1e-3, 1e-2]}, out=tmp_path / "a")
    with serving(tmp_path, run_code=True) as server:
        page = visit(f"http://127.0.0.1:{server.server_port}/")
        assert f"There is no run in {tmp_path}" in page.inner_text("#empty")
        assert f"purejaxppo train cartpole --out {tmp_path}/" in page.inner_text("#command")
        pj.run(CORRIDOR, **settings, callback=stop_at(20 * 32))
        wait_for_text(page, "#replay .note", "640 steps")
        page.locator("#ranking input").nth(1).uncheck()
        [(label, before)] = lines(page).items()
        zoom(page, 0.2, 0.6)
        zoomed = span(page)

        pj.resume(tmp_path / "a")
        set_scores(tmp_path / "a", [9, 0, 5, 6])  # the highest score is a lucky seed
        wait_for_text(page, "#replay .note", "Member 3 (lr = 0.01, seed 1) after 1,280 steps")
        wait_for_text(page, "#replay .note", "have the run's best mean score. It is the best of 2")
        assert {name: len(y) for name, y in lines(page).items()} == {label: 2 * len(before)}
        assert span(page) == pytest.approx(zoomed)

        # The page sees no gap: the same name has the same checkpoints, and the same winner.
        pj.run(CORRIDOR, **settings | {"seed": 7, "out": tmp_path / ".new"})
        set_scores(tmp_path / ".new", [9, 0, 5, 7])
        shutil.rmtree(tmp_path / "a")
        (tmp_path / ".new").rename(tmp_path / "a")
        wait_for_text(page, "#ranking b", "6")
        assert "seed 1" not in page.inner_text("#replay")
        wait_for_text(page, "#replay .note", "Member 3 (lr = 0.01, seed 8) after 1,280 steps")
        page.close()


def test_the_replay_samples_its_actions_if_evaluation_does():
    def replay(eval_sampled):
        run = pj.run(CORRIDOR, **tiny(1, seeds=1, lr=0, eval_sampled=eval_sampled))
        return Previews(run_code=True).make(RunDirectory(run.path), 0)

    greedy, sampled = replay(False), replay(True)
    assert "playing greedily" in greedy["text"] and "sampling its actions" in sampled["text"]
    assert greedy["image"] != sampled["image"]


def test_the_view_stays_while_runs_come_change_and_go(visit, tmp_path):
    invent_run(tmp_path / "sweep", 12, seeds=2, sweep={"clip": [0.1, 0.2, 0.3]})
    with serving(tmp_path) as server:
        page = visit(f"http://127.0.0.1:{server.server_port}/")
        page.locator("#ranking input").nth(1).uncheck()
        zoom(page, 0.5, 0.9)
        curves, zoomed = lines(page), pytest.approx(span(page))
        assert list(curves) == ["clip = 0.3", "clip = 0.1"]

        invent_run(tmp_path / "other", 12, env="Pendulum-v1", seeds=2, sweep={"clip": [0.1, 0.3]})
        wait_for_text(page, "[data-env=Pendulum-v1]", "new run")
        assert (lines(page), span(page)) == (curves, zoomed)

        invent_run(tmp_path / "second", 12)
        wait_for_text(page, "#picker summary", "2 of 2")
        renamed = {f"sweep, {name}": y for name, y in curves.items()}
        assert (lines(page), span(page)) == (renamed, zoomed)
        page.reload()
        wait_for_text(page, "#curves-note", "2 of 4 methods")
        assert (lines(page), span(page)) == (renamed, zoomed)

        # The row with the focus and the selected score then moves from the top to the bottom.
        page.evaluate("document.querySelector('#ranking input').focus()")
        page.keyboard.press("Space")
        assert list(lines(page)) == ["sweep, clip = 0.1"]
        page.evaluate("getSelection().selectAllChildren(document.querySelector('#ranking b'))")
        set_scores(tmp_path / "sweep", [900, 900, 800, 800, 1, 1])
        wait_for_text(page, "#ranking b", "900")
        assert (ranking(page)[-1][2], page.evaluate("String(getSelection())")) == ("1.0", "1.0")
        page.keyboard.press("Space")
        assert list(lines(page)) == ["sweep, clip = 0.1", "sweep, clip = 0.3"]

        page.click("#across")
        wait_for_text(page, "#study-name", "on 2 tasks")
        page.click("[data-env=CartPole-v1]")
        page.click("#picker summary")
        page.click("#no-runs")
        wait_for_text(page, "#empty", "No run is ticked. Tick one in the list above.")
        page.check("[data-run=sweep]")
        wait_for_text(page, "#curves-note", "2 of 3 methods")
        assert span(page) == zoomed

        for name in "second", "sweep":
            shutil.rmtree(tmp_path / name)
        wait_for_text(page, "#empty", "“sweep”. There is no run in Cart")
        page.click("[data-env=Pendulum-v1]")
        wait_for_text(page, "#title", "other")
        assert len(lines(page)) == 2
        assert not page.is_visible("#notice")
        page.close()


def test_a_ninth_run_is_drawn_and_the_others_keep_their_colours(visit, tmp_path):
    folder = tmp_path / "runs"
    for number in range(8):
        scored(folder / f"run{number}", [10 * number, 10 * number + 1], 3)
    with serving(folder) as server:
        page = visit(f"http://127.0.0.1:{server.server_port}/")
        before = colours(page)
        scored(folder / "best", [500, 501], 3)
        wait_for_text(page, "#learning .legend", "best")
        after = colours(page)
        assert after == before | {"best": after["best"]}
        assert len({*after.values()}) == len(lines(page)) == 9

        page.click("#picker summary")
        page.uncheck("[data-run=run7]")
        page.select_option("[name=statistic]", "iqm")
        report = visit(f"{report_of(folder)}#{page.url.partition('#')[2]}")
        assert report.inner_text("#picker summary") == "Runs shown: 8 of 9"
        assert (ranking(report), lines(report)) == (ranking(page), lines(page))
        assert colours(report) == colours(page) == {x: after[x] for x in after if x != "run7"}
        page.close()


def test_a_method_keeps_its_curve_and_its_colour(visit, tmp_path):
    scored(tmp_path / "sweep", range(12), 3, seeds=1, sweep={"lr": [*range(1, 13)]})
    scored(tmp_path / "other", [5.5], 3)
    with serving(tmp_path) as server:
        page = visit(f"http://127.0.0.1:{server.server_port}/")
        before = colours(page)
        page.click("#picker summary")
        page.uncheck("[data-run=sweep]")
        page.check("[data-run=sweep]")
        page.locator("#ranking input").first.uncheck()
        page.locator("#ranking input").last.check()
        page.locator("#ranking input").first.check()
        page.click("#show-best")
        assert colours(page) == before and len(before) == 8

        set_scores(tmp_path / "sweep", [100, *range(99, 88, -1)])  # the order is turned round
        wait_for_text(page, "#ranking b", "100")
        after = colours(page)
        assert after == before | {"sweep, lr = 1": after["sweep, lr = 1"]}
        assert len({*after.values()}) == 9
        page.close()


def test_a_runs_state_is_true_at_once(visit, tmp_path):
    with serving(tmp_path) as server:
        page = visit(f"http://127.0.0.1:{server.server_port}/")
        with launch.starting(plan("CartPole-v1", {}), tmp_path / "a", "") as held:
            for path in held.directory.path.iterdir():  # a long compilation writes nothing
                os.utime(path, (1e9, 1e9))
            wait_for_text(page, "#runs", "compiling")
            held.directory.save_summary()
            wait_for_text(page, "#runs", "training")
        wait_for_text(page, "#runs", "stopped")
        os.utime(tmp_path / "a/summary.json", (1e9, 1e9))
        with launch.resuming(tmp_path / "a", {}):
            wait_for_text(page, "#runs", "compiling")
        page.close()


def test_outside_scores_are_served_without_any_run(visit, tmp_path):
    outside_scores().to_csv(tmp_path / "scores.csv")
    with serving(tmp_path / "scores.csv") as server:
        page = visit(f"http://127.0.0.1:{server.server_port}/#env=CartPole-v1")
        assert [row[1] for row in ranking(page)] == ["SB3 (outside)", "CleanRL (outside)"]
        page.click("#across")
        wait_for_text(page, "#study-name", "on 3 tasks")

        # The table is corrected while the page is open, by way of a mistake.
        page.click("[data-env=CartPole-v1]")
        (tmp_path / "scores.csv").write_text("method,task,seed,score\nA,CartPole-v1,0,oops\n")
        wait_for_text(page, "#empty", "'oops' as its score")
        (tmp_path / "scores.csv").write_text("method,task,seed,score\nA,CartPole-v1,0,777\n")
        wait_for_text(page, "#ranking b", "777")
        page.close()


def test_the_server_gives_out_nothing_outside_its_folder(tmp_path_factory, tmp_path):
    outside = invent_run(tmp_path_factory.mktemp("outside"), 2)
    (tmp_path / "linked").symlink_to(outside)
    shutil.copytree(outside, tmp_path / "own")
    shutil.copytree(outside, tmp_path / "half", ignore=shutil.ignore_patterns("metrics"))
    (tmp_path / "half/metrics").symlink_to(outside / "metrics")
    files = sorted(tmp_path.rglob("*"))

    def ask(path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", server.server_port)
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()

    with serving(tmp_path) as server:
        assert server.server_address[0] == "127.0.0.1"
        content = json.loads(ask("/content")[1])
        assert [run["name"] for run in content["pages"][0]["runs"]] == ["own"]
        assert content["environments"] == [{"name": "CartPole-v1", "runs": ["own"]}]
        assert "half is left out" in content["problems"][0]
        assert ask(f"/replay?run={outside}&member=0") == (200, b"null")
        assert [ask(path)[0] for path in ("/own/run.json", "/../", "/replay")] == [404] * 3
        assert ask("/content", Host="elsewhere.invalid")[0] == 403
        assert ask("/", method="PUT")[0] == 501
    assert sorted(tmp_path.rglob("*")) == files

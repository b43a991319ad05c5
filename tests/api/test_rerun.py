"""A cell that is run again, and a job that is requeued."""

import json
import shutil
import sys
import types

import pytest
from helpers import NOISE, ROOT, Noise, assert_same_run, stop_at, tiny
from IPython.core.interactiveshell import InteractiveShell

import purejaxppo as pj
from purejaxppo.cli import main
from purejaxppo.experiment.plan import plan
from purejaxppo.runner import launch


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return pj.run(NOISE, out=tmp_path_factory.mktemp("whole"), resume=True, **tiny())


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.delattr("purejaxppo.runner.programs.Programs.compile")


@pytest.fixture
def pictures(monkeypatch):
    """As in a notebook: what its cell is shown, and whether each picture replaces the last."""
    shown = []

    def publish(data, update=False, **details):
        shown.append((data["image/png"], update))

    shell = InteractiveShell.instance()
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    monkeypatch.setattr(shell, "kernel", None, raising=False)
    monkeypatch.setattr(shell.display_pub, "publish", publish)
    monkeypatch.setattr("purejaxppo.api.live._LEAST_PAUSE", 0)
    monkeypatch.setattr("purejaxppo.api.live._PAUSE_TO_DRAWING", 0)
    monkeypatch.setattr("purejaxppo.runner.recorder._FLUSH_SECONDS", 0)
    yield shown
    InteractiveShell.clear_instance()


def given_again(source, out, use_edits=False, **settings):
    """The experiment that a launch with `resume` would train."""
    again = launch.Rerun(resume=True, use_edits=use_edits)
    with launch.launching(plan(source, settings), out, "", again) as held:
        return held.experiment


def test_a_cell_goes_on_after_a_disconnect_and_draws_its_curve(
    whole, tmp_path, single_steps, pictures
):
    cell = {"out": tmp_path, "resume": True, **tiny()}
    assert pj.run(Noise(), callback=stop_at(224), progress=False, **cell).summary.steps[0] == 224
    assert not pictures

    seen = []
    assert_same_run(pj.run(Noise(), callback=seen.append, **cell), whole)
    assert [rows.step[0] for rows in seen] == [256, 288, 320]
    assert [is_update for _, is_update in pictures] == [False, True, True, True]
    assert pictures[0][0] != pictures[1][0]


def test_a_curve_that_fails_costs_a_warning_alone(whole, pictures, no_compiling, monkeypatch):
    monkeypatch.setattr(pj.Run, "plot", lambda _: 1 / 0)
    with pytest.warns(RuntimeWarning, match="live curve failed"):
        assert_same_run(pj.run(NOISE, out=whole.path, resume=True, **tiny()), whole)


def test_a_requeued_job_that_has_finished_prints_its_result(whole, no_compiling, capsys):
    flags = [f"--{name}={x}" for name, x in tiny().items()]
    assert main(["train", NOISE, *flags, f"--out={whole.path}", "--resume", "--json"]) == 0
    members = json.loads(capsys.readouterr().out)["members"]
    assert [each["eval_return"] for each in members] == whole.summary.eval_return.tolist()


def test_what_a_resume_may_change_may_differ(whole):
    experiment = given_again(NOISE, whole.path, **tiny(20, keep_every=2))
    assert (experiment.members[0].config.total_steps, experiment.options.keep_every) == (640, 2)


@pytest.mark.parametrize(
    ("source", "changes", "difference"),
    [
        (NOISE, {"lr": 0.5, "seeds": 2}, r"lr is \S+ there, and 0.5 here; seeds is 3 there, and 2"),
        (NOISE, {"sweep": {"lr": [1, 2]}}, r"sweep is {} there, and {'lr': \[1.*\]} here"),
        (NOISE, {"algorithm": "pqn"}, r"algorithm is 'ppo' there, and 'pqn' here"),
        (NOISE, {"eval_sets.a.env": NOISE}, "eval_sets is {} there"),
        ("CartPole-v1", {}, "env is '.*Noise' there, and 'CartPole-v1' here"),
    ],
)
def test_another_experiment_is_refused_with_the_difference(whole, source, changes, difference):
    before = {file: file.read_bytes() for file in whole.path.rglob("*.*") if file.is_file()}
    with pytest.raises(pj.UsageError, match=f"holds another experiment: .*{difference}"):
        pj.run(source, out=whole.path, resume=True, **tiny() | changes)
    assert before == {file: file.read_bytes() for file in before}


def test_resume_needs_a_folder_of_its_own(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for settings, message in [
        ({"resume": True}, "Name it with out"),
        ({"resume": True, "out": tmp_path}, "never overwritten"),
        ({"resume": "runs/a"}, "use true or false"),
        ({"use_edits": True}, "no effect without resume"),
    ]:
        with pytest.raises(pj.UsageError, match=message):
            pj.run(NOISE, **settings)


def test_code_may_move_but_an_edit_is_taken_only_if_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out, file = tmp_path / "run", shutil.copy(ROOT / "envs/nim.py", tmp_path / "nim.py")
    given_again("nim.py:Nim", out)
    (tmp_path / "moved").mkdir()
    moved = shutil.copy(file, tmp_path / "moved/nim.py")
    assert given_again(f"{moved}:Nim", out).members[0].env == f"{moved}:Nim"

    for each in file, moved:
        each.write_text(each.read_text().replace("5, 13", "6, 13"))
    with pytest.raises(pj.UsageError, match="holds another experiment: env is"):
        given_again(f"{moved}:Nim", out)
    with pytest.warns(RuntimeWarning, match="uses its own copy"):
        assert given_again("nim.py:Nim", out).members[0].env.startswith(str(out / "code"))
    assert given_again("nim.py:Nim", out, use_edits=True).members[0].env == "nim.py:Nim"


@pytest.mark.parametrize("run", ["format-1/taxi", "format-2/kinds/plain/run"])
def test_a_run_of_an_older_format_is_known_by_its_experiment(run, tmp_path):
    out = shutil.copytree(ROOT / "tests/stored" / run, tmp_path / "run")
    stored = launch.reopened(launch.RunDirectory(out), {})
    assert given_again(out / "experiment.toml", out).members == stored.members
    with pytest.raises(pj.UsageError, match=r"eval_sets is {} there"):
        given_again(out / "experiment.toml", out, eval_sets={"a": {"env": NOISE}})

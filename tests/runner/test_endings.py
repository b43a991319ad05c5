"""Whatever ends a run, its last chunk is saved, the cause is named, and the process exits."""

import os
import shlex
import signal
import subprocess
import sys
import time

import gymnasium
import psutil
import pytest
from helpers import NOISE, ROOT, stop_at, tiny
from host_envs import Counter

import purejaxppo as pj
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.runs.files import how_to_resume


def workers():
    return gymnasium.make_vec("CartPole-v1", 2, "async")


def saved_steps(folder):
    return RunDirectory(folder).checkpoints.require([0]).iteration * 16


@pytest.mark.parametrize("target", ["SIGINT", "SIGTERM", "SIGHUP", "worker"])
def test_a_signal_to_the_whole_job_or_a_dead_worker_loses_nothing(target, tmp_path):
    out = tmp_path / "a run"
    line = (
        f"train test_endings:workers --num-envs 2 --rollout-steps 8 --total-steps 1e8 --out '{out}'"
    )
    job = subprocess.Popen(
        [sys.executable, "-m", "purejaxppo", *shlex.split(line)],
        cwd=ROOT / "tests/runner",
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: [
            signal.signal(x, signal.SIG_DFL) for x in (signal.SIGINT, signal.SIGHUP)
        ],
    )
    try:
        while not list(out.glob("metrics/*.parquet")):
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.1)
        logged = pj.load(out).metrics.step.max()
        if target == "worker":
            psutil.Process(job.pid).children()[-1].kill()
        else:
            os.killpg(job.pid, signal.Signals[target])
        said = job.communicate(timeout=60)[1]  # it ends once no worker holds the pipe
    finally:
        job.kill()
    assert job.returncode
    assert f"Saved. Go on with: purejaxppo resume '{out}'" in said
    assert ("was killed by SIGKILL" in said) == (target == "worker")
    assert pj.load(out).metrics.step.tolist() == [*range(16, saved_steps(out) + 1, 16)]
    assert saved_steps(out) >= logged


class Crashing(Counter):
    steps, last = 0, 10**9

    def step(self, action):
        self.steps += 1
        if self.steps > Crashing.last:
            raise ZeroDivisionError("the solver failed")
        return super().step(action)


@pytest.mark.parametrize("settings", [{}, {"pbt_every": 1, "seeds": 2}])
def test_after_a_simulators_error_the_last_finished_chunk_is_saved(
    settings, tmp_path, single_steps, monkeypatch
):
    monkeypatch.setattr(Crashing, "last", 3 * 8 + 2)
    with pytest.raises(ZeroDivisionError, match="the solver failed"):
        pj.run(
            "test_endings:Crashing", out=tmp_path, **tiny(5, seeds=1, eval_episodes=4) | settings
        )
    assert set(pj.load(tmp_path).summary.steps) == {3 * 32}
    assert pj.resume(tmp_path).metrics.query("member == 0").step.tolist() == [32, 64, 96, 128, 160]


def test_an_error_in_an_evaluation_keeps_the_chunk_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(Crashing, "last", 40)
    with pytest.raises(ZeroDivisionError):
        pj.run("test_endings:Crashing", out=tmp_path, **tiny(5, seeds=1, eval_every=2))
    run = pj.load(tmp_path)
    assert run.metrics.step.tolist() == [32, 64] == [32, *run.summary.steps]


def test_a_callback_finds_the_checkpoint_of_the_rows_that_it_is_given(tmp_path, single_steps):
    seen = []

    def note(rows):
        seen.append(
            (rows.step.max(), RunDirectory(tmp_path).checkpoints.require([0]).iteration * 32)
        )

    pj.run(NOISE, out=tmp_path, callback=note, checkpoint_seconds=0, **tiny(3))
    assert seen == [(32, 32), (64, 64), (96, 96)]


@pytest.mark.parametrize("lists", ["0/members.json", "**/members.json"])
def test_an_emptied_list_of_members_is_done_without(lists, single_steps):
    run = pj.run(NOISE, callback=stop_at(64), **tiny())
    for path in run.path.glob(f"checkpoints/{lists}"):
        path.write_text("")
    assert pj.resume(run.path).summary.steps.tolist() == [320] * 3
    assert RunDirectory(run.path).checkpoints.together(range(3)) == [[0, 1, 2]]


def test_a_notebook_is_told_to_resume_in_python(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    assert how_to_resume(tmp_path / "it's") == f'pj.resume("{tmp_path}/it\'s")'


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="It pins a process to a core")
def test_on_one_core_xla_gets_a_second_thread_to_empty_its_queue():
    script = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import purejaxppo"
    variables = {name: x for name, x in os.environ.items() if name != "PJRT_NPROC"}
    line = [sys.executable, "-c", f"{script}; print(os.environ['PJRT_NPROC'])"]
    assert subprocess.check_output(line, env=variables, text=True).strip() == "2"


PAYING = """
from helpers import Clock


class Paying(Clock):
    def step(self, key, time, action, params):
        return super().step(key, time, action, params | dict(reward={}))


def make():
    return Paying(max_steps=2)
"""


def test_a_resumed_run_uses_its_own_code_until_it_is_told_to_take_an_edit(tmp_path):
    def returns(iterations, **changes):
        run = pj.resume(tmp_path / "run", total_steps=32 * iterations, **changes)
        return run.metrics.episode_return.tolist()

    file = tmp_path / "paying.py"
    file.write_text(PAYING.format(1.0))
    pj.run(f"{file}:make", out=tmp_path / "run", **tiny(1, seeds=1))
    file.write_text(PAYING.format(50.0))
    with pytest.warns(RuntimeWarning, match="uses its own copy.*--use-edits"):
        assert returns(2) == [2, 2]
        assert pj.load(tmp_path / "run").evaluate().eval_return.tolist() == [2]
    assert returns(3, use_edits=True) == [2, 2, 100]
    file.unlink()
    assert returns(4) == [2, 2, 100, 100]
    assert [x.read_text() for x in tmp_path.glob("run/code/*/paying.py.1")] == [PAYING.format(1.0)]

import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import Noise, assert_same, assert_same_run, differ, stop_at, tiny

import purejaxppo as pj
from purejaxppo.cli import main
from purejaxppo.runs.checkpoints import read_arrays
from purejaxppo.runs.policies import KeptPolicies

OBS = np.array([95.0, 100.0, 108.0], np.float32)
DRAWN = f"{__file__}:Drawn"


class Drawn(Noise):
    def render(self, state, params):
        return np.eye(8)


@pytest.fixture(scope="module")
def series():
    return pj.run(DRAWN, keep_every=4, **tiny())


@pytest.fixture(scope="module")
def stopped():
    """The same run, without kept policies, as it stood after its fourth iteration."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("purejaxppo.runner.batch._CHUNK_SECONDS", 0)
        return pj.run(DRAWN, callback=stop_at(128), **tiny())


def test_a_kept_policy_is_the_one_that_the_run_had_at_that_step(series, stopped):
    assert series.kept_steps(2) == [128, 256, 320]
    assert_same(series.policy(2, step=128), stopped.policy(2))
    assert_same(series.policy(2, step=320), series.policy(2))
    assert differ(series.policy(2, step=128), series.policy(2))
    assert stopped.kept_steps() == []
    assert not (stopped.path / "policies").exists()


def test_the_commands_play_and_export_a_kept_policy(series, stopped, tmp_path, capsys):
    assert main(["eval", str(series.path), "--step", "128", "--json"]) == 0
    played = pd.DataFrame(json.loads(capsys.readouterr().out)["members"])
    assert played.steps.tolist() == [128] * 3
    assert played.eval_return.tolist() == stopped.evaluate().eval_return.tolist()

    out = tmp_path / "policy.jax"
    assert main(["export", str(series.path), "--step", "128", "--sample", "--out", str(out)]) == 0
    inputs = np.tile(OBS, (4096, 1)), np.arange(4096, dtype=np.uint32)
    then = stopped.export(tmp_path / "then.jax", greedy=False)
    assert_same(*(jax.export.deserialize(x.read_bytes()).call(*inputs) for x in (out, then)))


def test_a_video_of_a_kept_policy_has_a_name_of_its_own(series, stopped):
    video = series.video(step=128, greedy=False)
    assert video.path.name == "member-0-step-128.gif"
    assert video.episode_return == stopped.video(greedy=False).episode_return


def test_a_run_starts_from_a_kept_policy(series):
    run = pj.run(DRAWN, init_from=series.path, init_step=256, lr=0.0, **tiny())
    assert_same(run.policy(1).params, series.policy(1, step=256).params)


def test_a_resume_drops_the_policies_beyond_its_checkpoint_and_keeps_them_again(
    series, stopped, tmp_path, monkeypatch
):
    """As after a kill between a policy and the next checkpoint."""
    folder = shutil.copytree(stopped.path, tmp_path / "run")
    shutil.copytree(series.path / "policies", folder / "policies")
    shutil.copy(folder / "policies/0/128.npz", folder / "policies/0/192.npz")
    shutil.copy(folder / "policies/0/128.npz", folder / "policies/0/256.npz")
    save = KeptPolicies.save

    def fail_at_the_end(self, members, step, arrays):
        if step == 320:
            raise pj.UsageError("The disk is full.")
        save(self, members, step, arrays)

    with monkeypatch.context() as patch, pytest.raises(pj.UsageError, match="disk is full"):
        patch.setattr(KeptPolicies, "save", fail_at_the_end)
        pj.resume(folder, keep_every=4)
    assert pj.load(folder).summary.steps.max() < 320  # no checkpoint has passed the lost policy

    resumed = pj.resume(folder)
    assert resumed.kept_steps() == series.kept_steps()
    assert_same(resumed.policy(step=256), series.policy(step=256))
    assert_same_run(resumed, series)


def test_a_kept_policy_needs_no_checkpoint_and_holds_no_replay_buffer(tmp_path):
    sizes = {
        "total_steps": 16,
        "num_envs": 2,
        "rollout_steps": 4,
        "hidden": [8],
        "eval_episodes": 0,
    }
    run = pj.run("Pendulum-v1", algorithm="sac", keep_every=1, learning_starts=8, **sizes)
    last = run.policy()
    shutil.rmtree(run.path / "checkpoints")
    assert_same(pj.load(run.path).policy(step=16), last)
    file = run.path / "policies/0/16.npz"
    assert not [name for name in read_arrays(file) if ".algorithm." in name or "opt_state" in name]
    assert file.stat().st_size < 50_000


def test_a_step_that_was_not_kept_is_refused_with_those_that_were(series, stopped, tmp_path):
    listed = "no policy at step 100. It has: 128, 256, 320"
    for attempt, message in [
        (lambda: series.policy(step=100), listed),
        (lambda: series.evaluate(step=100), listed),
        (lambda: pj.run(DRAWN, init_from=series.path, init_step=100, **tiny()), listed),
        (lambda: series.policy(step="../1/128"), "use a whole number"),
        (lambda: series.policy(step=128, best=True), "Drop one"),
        (lambda: stopped.policy(step=128), "Train with keep_every"),
        (lambda: pj.run(DRAWN, init_step=128), "no effect without init_from"),
        (lambda: pj.run(DRAWN, init_from=series.policy(), init_step=128), "init_from is no run"),
    ]:
        with pytest.raises(pj.UsageError, match=message):
            attempt()

    folder = shutil.copytree(series.path, tmp_path / "run")
    file = folder / "policies/0/128.npz"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(pj.UsageError, match=r"128\.npz is damaged"):
        pj.load(folder).policy(step=128)

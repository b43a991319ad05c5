import json
import shutil
import subprocess
import sys
import tomllib

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import (
    NOISE,
    ROOT,
    SETTINGS,
    AsAgents,
    Clock,
    Noise,
    assert_same,
    assert_same_run,
    differ,
    final_state,
    small,
    tiny,
)  # fmt: skip
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import purejaxppo as pj
from purejaxppo.experiment import definition
from purejaxppo.experiment.files import refuse_missing_objects
from purejaxppo.experiment.plan import plan
from purejaxppo.runs import files


@pytest.fixture(scope="module")
def run():
    return pj.run(NOISE, **tiny(10), eval_every=3, tensorboard=True)


def test_the_files_are_open_formats_that_hold_what_the_run_shows(run):
    manifest = json.loads((run.path / "run.json").read_text())
    assert manifest["format"] == 4
    assert manifest["launches"][0]["versions"]["jax"] == jax.__version__
    assert manifest["launches"][0]["device"] == "cpu"
    table = pd.read_parquet(run.path / "metrics").sort_values(["member", "step"], ignore_index=True)
    pd.testing.assert_frame_equal(table.drop(columns="seconds"), run.metrics)
    assert table.groupby("member").seconds.is_monotonic_increasing.all()
    summary = json.loads((run.path / "summary.json").read_text())
    pd.testing.assert_frame_equal(pd.DataFrame(summary["members"]), run.summary)


def test_the_stored_experiment_spells_out_every_setting_and_reruns_it(run):
    assert set(SETTINGS) < set(tomllib.loads((run.path / "experiment.toml").read_text()))
    assert_same_run(pj.run(run.path / "experiment.toml"), run)


def test_any_experiment_comes_back_from_its_file_as_the_same_members(tmp_path):
    changes = {
        "seeds": [7, 3], "samples": 5, "value_clip": np.inf, "activation": jax.nn.softplus,
        "env_options": {"size": None, "odd key": 'a "quote"\n'}, "env_params": {"g": np.ones(2)},
        "policies": {"a.b/c": {"lr": np.float32(0.5), "hidden": (3,), "memory": None}},
        "sweep": {"env_options": [{"long": [1, 2]}, {"long": [3]}], "lr": "log:1e-4..1",
                  "memory": [None, "gru"], "hidden": [[4], [4, 4]]},
    }  # fmt: skip
    first = plan("CartPole-v1", changes)
    definition.keep(first, tmp_path)
    second = definition.reopen(tmp_path, definition.describe(first), {})
    for a, b in zip(first.members, second.members, strict=True):
        assert (a.seed, a.swept, a.hyper, a.env_options) == (
            b.seed,
            b.swept,
            b.hyper,
            b.env_options,
        )
        assert a.config.replace(activation="tanh") == b.config.replace(activation="tanh")
        assert b.config.activation.endswith(":softplus")
        assert b.env_params == {"g": (1.0, 1.0)}


def test_objects_that_a_file_cant_hold_are_asked_for_and_taken_back(tmp_path):
    given = {"sweep": {"env": [Clock(1), Clock(2)]}, "env_options": {"by_number": {1: 2}}}
    first = plan(Clock(), given)
    definition.keep(first, tmp_path)
    for name in given:
        again = definition.reopen(tmp_path, definition.describe(first), _without(given, name))
        with pytest.raises(pj.UsageError, match=f"{name} held a Python object"):
            refuse_missing_objects(again.table())
    assert definition.reopen(tmp_path, definition.describe(first), given).members == first.members


def _without(table, name):
    return {key: value for key, value in table.items() if key != name}


def test_evaluating_every_3_of_10_iterations_changes_no_training(run):
    plain = pj.run(NOISE, **tiny(10))
    evaluated = run.metrics.dropna(subset="eval_return").query("member == 0")
    assert evaluated.step.tolist() == [96, 192, 288, 320]
    assert evaluated.eval_return.iloc[-1] == run.summary.eval_return[0]
    pd.testing.assert_frame_equal(run.metrics[list(plain.metrics)], plain.metrics, check_exact=True)
    states = final_state(run)
    np.testing.assert_equal({name: states[name] for name in final_state(plain)}, final_state(plain))
    with pytest.raises(pj.UsageError, match="eval_every"):
        plain.policy(best=True)


def test_the_best_policy_is_kept_beside_the_last():
    worsening = {"postprocess": lambda rollout: rollout.replace(reward=-rollout.reward)}
    run = pj.run(NOISE, **tiny(10), eval_every=3, **worsening)
    highest = run.metrics.loc[run.metrics.groupby("member").eval_return.idxmax()]
    assert run.summary.best_steps.tolist() == highest.step.tolist()
    best = run.evaluate(best=True, seed=0)
    assert best.eval_return.tolist() == highest.eval_return.tolist()
    assert best.steps.tolist() == highest.step.tolist()
    earlier = int(np.argmin(best.steps))
    assert best.steps[earlier] < 320
    assert differ(run.policy(earlier, best=True), run.policy(earlier))


def test_evaluation_repeats_the_summary_or_plays_other_episodes(run):
    loaded = pj.load(run.path)
    assert loaded.evaluate(seed=0).eval_return.tolist() == run.summary.eval_return.tolist()
    assert (loaded.evaluate().eval_return != run.summary.eval_return).all()
    assert_same(loaded.policy("best"), run.policy(int(run.summary.eval_return.idxmax())))


def test_tensorboard_reads_each_members_log(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "run")
    pj.resume(copy)  # writes the logs anew
    for folder in run.path, copy:
        log = EventAccumulator(str(folder / "tensorboard/member=2,seed=2")).Reload()
        own = run.metrics.query("member == 2")
        assert [(x.step, x.value) for x in log.Scalars("entropy")] == [
            *zip(own.step, own.entropy, strict=True)
        ]
        assert [x.step for x in log.Scalars("eval_return")] == [96, 192, 288, 320]


def test_a_callback_sees_every_row_once(run):
    seen = []
    pj.run(NOISE, **tiny(10), eval_every=3, callback=lambda rows: seen.append(rows) or "a value")
    rows = pd.concat(seen).sort_values(["member", "step"], ignore_index=True)
    pd.testing.assert_frame_equal(rows, run.metrics)


def test_nothing_is_overwritten_and_there_is_one_writer(run, tmp_path):
    with pytest.raises(pj.UsageError, match=r"never overwritten.*resume"):
        pj.run(NOISE, out=run.path)
    (tmp_path / "experiment.toml").write_text("mine")
    for taken in tmp_path, tmp_path / "experiment.toml":
        with pytest.raises(pj.UsageError, match="never overwritten"):
            pj.run(NOISE, out=taken)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    with files.locked(run.path), pytest.raises(pj.UsageError, match="Another process"):
        pj.resume(run.path)


def test_a_refused_run_leaves_nothing_behind(tmp_path):
    with pytest.raises(pj.UsageError, match="minibatches"):
        pj.run(NOISE, minibatches=7, out=tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_a_later_format_is_refused_by_name(run, tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(pj.UsageError, match=r"format 99.*upgrade"):
        pj.load(tmp_path)


def test_reading_runs_no_code_and_a_moved_run_has_its_own_copy(tmp_path):
    source, marker = tmp_path / "mine.py", tmp_path / "imported"
    source.write_text((ROOT / "envs/corridor.py").read_text() + f"\nopen({str(marker)!r}, 'w')\n")
    pj.run(f"{source}:Corridor", **tiny(2, seeds=1), out=tmp_path / "a")
    marker.unlink()
    source.write_text(source.read_text() + "EDITED = True")
    with pytest.warns(RuntimeWarning, match="mine.py or what it imports has changed"):
        pj.load(tmp_path / "a", checkpoint_seconds=1)
    source.unlink()
    moved = (tmp_path / "a").rename(tmp_path / "b")
    script = (
        f"import sys, purejaxppo as pj; run = pj.load({str(moved)!r}); repr(run)\n"
        "assert len(run.metrics) == 2 and 'gymnasium' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not marker.exists()
    assert str(moved) in plan(moved / "experiment.toml", {}).members[0].env
    pj.resume(moved)
    assert pj.load(moved.rename(tmp_path / "c")).policy().act(0)[0] in (0, 1)


def test_another_run_starts_from_the_networks_and_normalisers(run):
    started = pj.run(NOISE, **tiny(10, seeds=[2, 0, 1]), lr=0, init_from=run.path)
    assert_same(started.policy(0).params, run.policy(2).params)
    counts = final_state(started)["state.learners.agent.obs_stats.actor.count"]
    assert counts[:, 1].tolist() == [640] * 3
    assert started.metrics.step.min() == 32


def test_a_trained_policy_can_become_a_frozen_partner():
    env = AsAgents(**{"a/..": Noise(), "b": Noise()})
    first = pj.run(pj.PPO(env, small()))
    config = small(policies={"a/..": {"frozen": True}, "b": {"hidden": [4]}})
    second = pj.run(pj.PPO(env, config), seed=5, init_from=first.path, init_policies=["a/.."])
    assert_same(second.policy()["a/.."], first.policy()["a/.."])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden": [9]}, r"actor_0.bias is \(8,\) there, and \(9,\) here"),
        ({"normalize_obs": False}, "obs_stats.* and absent here"),
        ({"activation": "relu"}, "activation is tanh"),
        ({"policies": {"agent": {"activation": "relu"}}}, "activation is tanh"),
        ({"seed": 2}, "0 members with seed 3"),
        ({"init_member": 3}, "init_member = 3"),
        ({"init_policies": "agnt"}, "Did you mean 'agent'"),
    ],
)
def test_a_start_that_cant_fit_is_refused_before_compiling(run, changes, message, compilations):
    with pytest.raises(pj.UsageError, match=message):
        pj.run(NOISE, **tiny(**changes), init_from=run.path)
    assert not compilations


def test_groups_with_other_metrics_and_odd_labels_share_one_table():
    sweep = {"objective": ["clip", "clip_kl"], "value_clip": [0.2, np.inf]}
    run = pj.run(pj.PPO(Clock(max_steps=3), small()), sweep=sweep)
    table = pd.read_parquet(run.path / "metrics")
    assert table.groupby("objective").kl.count().to_dict() == {"clip": 0, "clip_kl": 4}
    assert run.summary.value_clip.tolist() == [0.2, np.inf] * 2
